"""Follows the files named by --log-file, and keeps the last lines of each launch."""
