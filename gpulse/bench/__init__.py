"""Load tests of an OpenAI-compatible endpoint. Start reading at `plan.py`, `run.py` and `result.py`."""
