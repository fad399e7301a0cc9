"""Decides which notifications are due, and delivers them. Start at `notify.py`, then `delivery.py`."""
