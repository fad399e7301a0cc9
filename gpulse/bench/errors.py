"""The benchmark's exceptions. Each message is one line that names the cause and contains no secret."""


class BadInput(ValueError):
    """A flag or a file cannot be used."""


class CannotStart(Exception):
    """Nothing was measured, because the endpoint was not ready or the run was stopped first."""
