"""The `label` filter of lists."""

from collections.abc import Mapping

from pydantic import BaseModel, Field

from core.names import Line


class LabelFilter(BaseModel):
    label: list[Line] = Field([], description="`NAME=VALUE`, or `NAME` for any value. Repeatable: all must hold")

    def fits(self, labels: Mapping[str, str]) -> bool:
        written = {*labels, *(f"{name}={value}" for name, value in labels.items())}
        return written.issuperset(self.label)
