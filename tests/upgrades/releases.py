"""The paths of each release's fixtures, and the constants that they share. Nothing here needs Django.

Each set was written by the code of its own release, and is never edited. 0.1.0 is commit 2431d56. 0.1.0.dev0 is an
earlier commit with the same schema, and has no PostgreSQL dump.
"""

import base64
import gzip
import json
import zlib
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from packaging.version import Version

FOLDER = Path(__file__).with_name("fixtures")
SECRET_KEY = "a fake key, for the upgrade fixtures only"
PASSWORD = "a fake password"
API_KEY, HEADER, PLATFORM_KEY = "fake-api-key", "fake-header", "fake-platform-key"
NODE = "gpu-1"


@dataclass(frozen=True)
class Release:
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def database(self):
        return self.folder / "gpulse.sqlite3.gz"

    @property
    def on_postgresql(self):
        """The same story told on PostgreSQL. It has a dump in place of the SQLite database and the backup."""
        return Release(self.folder / "postgresql")

    @property
    def dump(self):
        return self.folder / "gpulse.dump"

    @property
    def backup(self):
        return self.folder / "backup.gz"

    @property
    def envelope(self):
        return self.folder / "envelope.json"

    @property
    def message(self):
        return self.folder / "celery-message.json"

    @property
    def agent_state(self):
        return self.folder / "agent-state"

    @property
    def record(self):
        return self.folder / "recorded.json.gz"

    @cached_property
    def recorded(self):
        """What that release itself read from its database, and when."""
        return json.loads(gzip.decompress(self.record.read_bytes()))

    @property
    def reports(self):
        """In the order of their sequence: the envelope's, the Celery message's and the spool's."""
        queued = json.loads(zlib.decompress(base64.b64decode(json.loads(self.message.read_bytes())["body"])))[0][0]
        spooled = [path.read_text() for path in sorted((self.agent_state / "spool").iterdir())]
        texts = [json.loads(self.envelope.read_bytes())["report"], queued["report"], *spooled]
        return [json.loads(text, object_hook=_with_links_listed) for text in texts]

    @property
    def made_at(self):
        return datetime.fromisoformat(self.recorded["at"])


def _with_links_listed(record):
    if not isinstance(record.get("nvlinks"), str):
        return record
    links = (link.split(":") for link in record["nvlinks"].split(","))
    listed = [{"index": int(index), "active": state == "up", "errors": int(errors)} for index, state, errors in links]
    return record | {"nvlinks": listed}


def every_release():
    """Oldest first."""
    return sorted(
        (Release(path.parent) for path in FOLDER.glob("*/recorded.json.gz")), key=lambda release: Version(release.name)
    )
