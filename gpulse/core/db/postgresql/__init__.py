"""Django's PostgreSQL backend, with a deadline on every exchange with the server."""
