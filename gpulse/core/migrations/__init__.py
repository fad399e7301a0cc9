"""The core app's database migrations."""
