"""Sends live pages their updates over a websocket."""
