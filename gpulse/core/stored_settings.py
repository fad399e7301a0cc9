"""Groups of settings that are stored in the database, and read and written as pydantic models."""

from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from gpulse.core.models import Setting


class StrictModel(BaseModel):
    """The base of models that users write. A misspelt key is an error, instead of being ignored."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True, hide_input_in_errors=True
    )


class StoredSettings(StrictModel):
    section: ClassVar[str]

    @classmethod
    def load(cls) -> Self:
        return cls.model_validate(
            Setting.objects.filter(name=cls.section).values_list("value", flat=True).first() or {}
        )

    def store(self) -> None:
        # Store only what the user set, so that the rest follows the defaults of later releases.
        value = self.model_dump(mode="json", exclude_unset=True)
        Setting.objects.update_or_create(name=self.section, defaults={"value": value})
