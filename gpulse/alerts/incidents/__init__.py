"""Opens, updates and closes incidents, and keeps their record: timeline, charts and post-mortem."""
