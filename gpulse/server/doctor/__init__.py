"""The checks of `gpulse doctor server`. Every module here except `checks` needs Django to be set up before import."""
