"""Endpoints and their replicas: their settings, their states, and their links to the GPUs that they run on."""
