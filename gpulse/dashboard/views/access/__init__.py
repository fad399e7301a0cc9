"""The sign-in page and the Settings pages."""
