"""Sends live pages their updates over a websocket.

A live page is one that updates itself without a reload. A frame is one update: the page's title and HTML, as JSON.
"""
