"""Helpers that every layer may use. Nothing here imports Django, so the agent can use them too."""
