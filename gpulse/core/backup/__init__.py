"""Backups that any database can load: `archive` is the file, `dump` fills it, and `load` reads it back."""
