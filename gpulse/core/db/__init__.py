"""Database helpers: locks, bulk writes, the row cache, query deadlines and outage detection."""
