"""The views of the dashboard's pages, and of /healthz and /metrics."""
