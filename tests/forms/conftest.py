import pytest

from tests.support.html_forms import signed_in_admin


@pytest.fixture
def ada(db):
    """An admin's browser."""
    return signed_in_admin()


@pytest.fixture
def incident(rig):
    """The id of an open incident."""
    from gpulse.alerts.models import Incident

    rig.configure(pending="0s")
    server = rig.endpoint()
    rig.run(10, 10)
    server.close_port()
    rig.run(60, 10)
    return Incident.objects.get().pk
