"""Coverage-guided fuzzing of gpulse's own parsers: `./run fuzz TARGET`. Only `__main__` needs atheris."""
