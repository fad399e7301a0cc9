import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("gpulse", "fleet", "endpoints", "probes")
POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{+[\w,{}]+\})\+")


def test_no_group_has_a_possessive_repeat():
    """Debian 12's Python 3.11.2 matches `(?:...)*+` wrongly, so text passes the log filter. Write `(?>(?:...)*)`."""
    sources = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert [str(path.relative_to(ROOT)) for path in sources if POSSESSIVE_GROUP.search(path.read_text())] == []
