"""What applying a fleet file changed, as the API returns it and `gpulse apply` reads it."""

from pydantic import BaseModel, Field


class FieldChangeOut(BaseModel):
    """One setting that differs. Each value is JSON text, or a note that stands for a secret, or null if not set."""

    name: str = Field(description="A dotted path, such as `labels.team`")
    old: str | None
    new: str | None


class AppliedOut(BaseModel):
    what: str
    change: str
    keys_dropped: bool  # stored API keys were dropped, because the scheme, host, port or CA changed
    fields: list[FieldChangeOut] = Field([], description="Only in a dry run")
    warnings: list[str] = Field([], description="Such as its names and labels that match nothing in the fleet")

    @property
    def is_change(self) -> bool:
        return self.change != "unchanged"


class ApplyOut(BaseModel):
    dry_run: bool
    changes: list[AppliedOut]
