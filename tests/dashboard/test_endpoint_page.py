"""An endpoint's page and form: how replicas are named, GPUs grouped and fields arranged."""

from unittest.mock import Mock

import pytest

from fleet.models import Gpu
from gpulse.common.sizes import GIB
from gpulse.core.models import Role
from gpulse.dashboard.forms.endpoint import KINDS, EndpointForm
from gpulse.dashboard.memory_bar import MemoryBar, segments
from gpulse.dashboard.templatetags.gpu_groups import group_identical_gpus
from gpulse.diagnosis.memory.breakdown_items import make_item
from gpulse.diagnosis.memory.estimate import FigureBasis
from tests.support.engine_process import EngineProcess
from tests.support.rig import gpu, process


@pytest.fixture
def viewer(rig, as_role, monkeypatch):
    monkeypatch.setattr("django.utils.timezone.now", lambda: rig.now)
    return as_role(Role.VIEWER)


def test_a_replica_is_named_by_its_node_unless_that_is_shared_or_unknown(rig, viewer):
    rig.node("gpu-1")
    rig.node("gpu-2")
    nodes = {"http://a:1": "gpu-1", "http://b:1": "gpu-2", "http://b:2": "gpu-2", "http://c:1": None}
    rig.endpoint(url=None, replicas=[{"url": url, "node": node} for url, node in nodes.items()])
    rig.run(10, 10)
    labels = viewer.get("/api/v1/history/endpoints/chat").json()["labels"]
    assert labels == {url: url for url in nodes} | {"http://a:1": "gpu-1"}


def test_replicas_that_share_a_node_are_named_by_their_gpus_in_the_table_and_the_charts(rig, viewer):
    node = rig.node()
    for index, server in enumerate(rig.endpoint(url=None, replicas=["gpu-1:8000", "gpu-1:8001"])):
        EngineProcess(server, node, 8000 + index)
    rig.run(20, 10)
    names, page = ["gpu-1 GPU 0", "gpu-1 GPU 1"], viewer.get("/endpoints/chat").text
    assert sorted(viewer.get("/api/v1/history/endpoints/chat").json()["labels"].values()) == names
    assert all(f'<th scope="row"><a href="/nodes/gpu-1">{name}</a>' in page for name in names)


@pytest.mark.parametrize(("held_gib", "alike"), [((70, 70, 70.01), 3), ((70, 60, 70), 2)])
def test_identical_gpus_share_one_breakdown(rig, viewer, held_gib, alike):
    node = rig.node()
    engine = node.launch(0.9)
    node.gpus = [gpu(f"GPU-{index}", processes=[process(held, engine)]) for index, held in enumerate(held_gib)]
    server = rig.endpoint()
    rig.run(20, 10)
    server.close_port()
    rig.run(60, 10)
    for url in ("/endpoints/chat", f"/incidents/{rig.open()[0].pk}"):
        page = viewer.get(url).text
        assert f"<h3>{alike} \u00d7 " in page and page.count('class="legend"') == 4 - alike


def test_ranks_whose_overheads_are_only_estimated_join_the_rank_that_logged_them():
    def replica(pk, graphs_gib, basis):
        items = [make_item("weights", 30 * GIB), make_item("cuda-graphs", graphs_gib * GIB, basis)]
        tile = Mock(gpu=Gpu(pk=pk), fault=None, is_live=True, bars=[MemoryBar(segments(items))])
        return Mock(tiles=[tile])

    ranks = [(1, 0.5, FigureBasis.LOGGED), (2, 0.2, FigureBasis.ESTIMATED), (3, 0.2, FigureBasis.LOGGED)]
    groups = group_identical_gpus([replica(*rank) for rank in ranks])
    assert [[tile.gpu.pk for tile in group.tiles] for group in groups] == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("engine", "role", "is_labelled"), [("vllm", "prefill", True), ("sglang", "prefill", False), ("vllm", None, False)]
)
def test_ttft_is_labelled_where_prefill_is_added(rig, viewer, engine, role, is_labelled):
    for server in rig.endpoint(url=None, replicas=[{"url": "http://a:8000", "role": role}, "http://b:8000"]):
        server.identity = server.identity.model_copy(update={"engine": engine})
    rig.run(10, 10)
    assert ("(time to first token), estimated from prefill" in viewer.get("/endpoints/chat").text) == is_labelled


@pytest.mark.parametrize("kind", KINDS)
def test_the_form_shows_each_field_once(kind):
    form = EndpointForm(kind=kind)
    shown = [*form.essential_fields, *(field for group in form.groups for field in group.fields)]
    assert sorted(field.name for field in shown) == sorted(form.fields)


def test_only_a_group_with_an_error_opens_and_a_closed_one_names_what_is_set():
    form = EndpointForm({"name": "chat", "url": "http://a:8000", "interval": "soon", "ttft": "500ms"})
    assert form.spec() is None
    assert [group.title for group in form.groups if group.has_errors] == ["Timing"]
    assert next(group.set_labels for group in form.groups if group.title == "SLOs") == ["TTFT SLO"]


def test_an_open_incident_is_a_strip_above_the_charts(rig, viewer):
    server = rig.endpoint()
    rig.run(10, 10)
    server.close_port()
    rig.run(60, 10)
    [incident] = rig.open()
    strip = viewer.get("/endpoints/chat").text.partition("<figure")[0].partition('class="incident-strip"')[2]
    assert f'<a href="/incidents/{incident.pk}">{incident.title}</a>' in strip
