"""The /api/v1 routes for endpoints."""
