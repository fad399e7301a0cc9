"""What the benchmark raises. A message is one line that names the cause, holds no secret, and is safe to show."""


class BadInput(ValueError):
    """A flag or a file cannot be used."""


class CannotStart(Exception):
    """The endpoint is not ready, or the run was stopped, before anything was measured."""
