"""The Django app that the others build on: authentication, audit log, middleware, time series and backups."""
