"""A target is a module with `seeds()`, and `check(data)`, which raises when a property does not hold for those bytes.

It may also have `mutate(data, random)`, where changing single bytes would seldom give an input that is accepted.
"""

from pathlib import Path

TARGETS = ("messages", "reports", "logs", "launches", "models", "streams", "metrics", "blocks")
FIXTURES = Path(__file__).parents[3] / "tests" / "fixtures"
FOUND = Path(__file__).parents[1] / "found"  # inputs that once failed, by target. The tests try each again.
