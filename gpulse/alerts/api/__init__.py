"""The API routes of incidents, silences, rules and receivers."""
