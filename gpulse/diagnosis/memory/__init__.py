"""Where a launch's memory went, and whether another will fit."""
