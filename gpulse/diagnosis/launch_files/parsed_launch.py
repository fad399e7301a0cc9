"""What every format is read into."""

import re
from dataclasses import dataclass, field, replace

from gpulse.common.redaction import mask_text
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, engine_of_image
from gpulse.diagnosis.launch_redaction import KEPT_VARIABLES

# Stands in a value for a variable that the file does not define. No real argument can hold it.
UNRESOLVED = "\0"
_MAX_NOTES = 8


@dataclass(frozen=True)
class ParsedLaunch:
    """The launch still holds its secrets: pass it through `safe_launch` before it is stored or shown."""

    launch: Launch
    form: ConfigFormat = ConfigFormat.FLAGS
    version: str | None = None
    notes: list[str] = field(default_factory=list)
    unseen: frozenset[str] = frozenset()  # flags that are set, to a value that the file does not give

    def noting(self, *notes: str) -> "ParsedLaunch":
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))

    def without_unresolved(self) -> "ParsedLaunch":
        launch = self.launch
        flags = {name: value for name, value in launch.flags.items() if UNRESOLVED not in name + value}
        environment = {name: value for name, value in launch.environment.items() if UNRESOLVED not in value}
        model = None if UNRESOLVED in (launch.model or "") else launch.model
        unseen = [name for name in launch.flags if name not in flags and re.fullmatch(r"[\w.-]{1,60}", name)]
        names = ["the model"] * (model != launch.model) + [f"--{mask_text(name)}" for name in unseen]
        names += sorted(KEPT_VARIABLES.intersection(launch.environment).difference(environment))
        notes = [f"The value of {name} is not in the file, so it was left out." for name in names[:_MAX_NOTES]]
        seen = Launch(model, flags, environment, launch.engine)
        return replace(self, launch=seen, unseen=frozenset(unseen)).noting(*notes)


def version_of_image(image: str) -> str | None:
    """Vendors number their images in their own way, as in nvcr.io/nvidia/vllm:25.09, which says nothing."""
    engine = engine_of_image(image)
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    major = "[0-3]" if engine == "tgi" else "0"
    match = re.search(rf"(?:^v?|vllm[_-]?v?)({major}\.[0-9]{{1,3}}\.[0-9]{{1,3}})(?![0-9])", tag)
    return match[1] if engine and match else None
