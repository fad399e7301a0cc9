"""Signing in, the Settings pages, and who may hold a socket."""
