"""The API routes for accounts and the audit log, and the pagination, filter and CSV helpers of all routes."""
