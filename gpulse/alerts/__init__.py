"""Alerting: rules find problems, findings become incidents, and notifications go to receivers."""
