"""Breaks down a launch's GPU memory (`gpulse memory`), and predicts whether a launch will fit (`gpulse fit`)."""
