"""Each endpoint's peak and trend against its capacity. `assess.py` joins the parts, which are pure functions."""
