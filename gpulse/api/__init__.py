"""Assembles /api/v1 from the apps' routers, and holds the routes that span several apps."""
