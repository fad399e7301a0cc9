"""The dashboard's Django forms."""
