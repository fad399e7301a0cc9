"""The probe process, which makes the requests and times them. Nothing in this package may import Django."""
