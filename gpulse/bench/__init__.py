"""Load tests of an OpenAI-compatible endpoint. Start at `plan.py`, `run.py` and `result.py`."""
