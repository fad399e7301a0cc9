"""Backups that SQLite and PostgreSQL can both load.

`archive` is the file format, `dump` writes it, `load` restores it.
"""
