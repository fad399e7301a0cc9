"""Follows the files given by --log-file, and keeps the start-up lines and last lines of each launch."""
