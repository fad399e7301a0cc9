"""Forecasts each endpoint's peak load against its capacity.

`inputs.py` reads the database, `endpoint.py` combines the pure functions of the other modules, and `fleet.py` stores
the results.
"""
