"""Benchmark runs on the server: started here or uploaded, and stored with the endpoint's settings at the time."""
