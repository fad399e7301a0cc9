"""Tells the receivers when gpulse itself stops evaluating, without relying on the database. Start at `monitor`."""
