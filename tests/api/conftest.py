import pytest

from gpulse.core.models import Role
from tests.support.small_fleet import populate


@pytest.fixture
def admin(rig, as_role, monkeypatch):
    """A client of a populated fleet."""
    populate(rig, monkeypatch)
    return as_role(Role.ADMIN)
