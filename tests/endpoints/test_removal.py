"""A node or an endpoint that is removed after the rules have read the fleet, and before they write."""

import pytest
from django.db import connection

from endpoints.linking.linker import Linker
from endpoints.models import Endpoint, Replica
from fleet.models import Node
from gpulse.alerts.evaluation import evaluate


@pytest.mark.parametrize("model", [Node, Endpoint])
def test_evaluation_links_nothing_to_what_has_just_been_removed(rig, monkeypatch, model):
    rig.node().launch()
    rig.endpoint()
    rig.run(20)
    assert Replica.engines.through.objects.all().delete()[0] == 1
    link = Linker.link

    def remove_and_link(linker, snapshot):
        model.objects.all().delete()
        link(linker, snapshot)

    monkeypatch.setattr(Linker, "link", remove_and_link)
    evaluate.evaluate(rig.now)
    connection.check_constraints()
    assert not Replica.engines.through.objects.exists()
