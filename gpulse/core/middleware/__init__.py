"""Django and ASGI middleware: authentication, auditing, request limits, proxy headers and security headers."""
