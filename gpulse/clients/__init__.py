"""Clients for the servers that gpulse watches: guarded HTTP, health checks, generation probes and platform APIs."""
