from urllib.parse import quote

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from endpoints.models import Endpoint
from gpulse.alerts.models import Incident
from gpulse.common.sizes import GIB
from gpulse.core.models import Role
from gpulse.dashboard.memory_bar import usage_by_process
from gpulse.protocol import report as schema
from tests.support.rig import gpu, process

HOSTILE = '<script>alert("x")</script>&?#%'


@pytest.fixture
def admin(as_role):
    return as_role(Role.ADMIN)


def test_an_empty_overview_says_what_to_do_next(admin):
    assert all(hint in admin.get("/").text for hint in ("Add one by its URL", "Add a node", "Add a receiver"))


def test_pages_render_before_anything_is_known_and_with_nothing_readable(rig, admin):
    node = rig.node()
    rig.endpoint(node="gpu-1")
    pages = ["/", "/nodes/gpu-1", "/endpoints/chat", "/incidents?page=x&state=y", "/edit-endpoint/chat", "/metrics"]
    pages += [f"/api/v1/{route}" for route in ("nodes", "gpus", "history/nodes/gpu-1", "history/endpoints/chat")]
    assert {admin.get(page).status_code for page in pages} == {200}
    node.gpus = [schema.Gpu(uuid="GPU-0", index=0)]
    rig.run(10)
    assert {admin.get(page).status_code for page in pages} == {200}
    assert "memory unknown" in admin.get("/").text
    assert admin.get("/api/v1/gpus").json()["items"][0]["memory_used_bytes"] is None


def test_a_users_or_a_nodes_text_stays_text_on_every_page(rig, admin):
    node = rig.node()
    engine = node.launch(0.9, model=HOSTILE, version=f"0.32.0{HOSTILE}")
    node.launch(port=9, model=HOSTILE)
    node.gpus = [gpu(processes=[process(66, engine), process(12, name=HOSTILE, user=HOSTILE)], name=HOSTILE)]
    rig.endpoint(HOSTILE, labels={HOSTILE: HOSTILE})
    rig.run(40)
    node.end(engine, log_lines=[f"CUDA out of memory {HOSTILE}"])
    rig.run(10)
    pages = ["/", "/incidents", "/nodes/gpu-1", f"/endpoints/{quote(HOSTILE)}", f"/edit-endpoint/{quote(HOSTILE)}"]
    for page in pages + [f"/incidents/{incident.pk}" for incident in Incident.objects.all()]:
        text = admin.get(page).text
        assert "&lt;script&gt;" in text and "<script>alert" not in text, page


@pytest.mark.parametrize("page", ["/", "/api/v1/endpoints", "/api/v1/gpus", "/metrics"])
def test_queries_do_not_grow_with_the_fleet(rig, admin, page):
    counts = []
    admin.get("/api/v1/me")  # a token's first use is written down
    for number in range(3):
        node = rig.node(f"gpu-{number}")
        node.gpus = [gpu(f"GPU-{number}", [process(70, node.launch())])]
        rig.endpoint(f"chat-{number}", f"gpu-{number}:8000")
        rig.run(10)
        with CaptureQueriesContext(connection) as queries:
            assert f"chat-{number}" in admin.get(page).text or f"GPU-{number}" in admin.get(page).text
        counts.append(len(queries))
    assert len(set(counts)) == 1


def test_the_form_keeps_what_was_typed_when_it_names_a_mistake(admin):
    typed = {"name": "chat", "url": "gpu-1:8000", "api_key": "hunter2", "stuck_after": "soon", "labels": "team"}
    answer = admin.post("/add-endpoint", typed)
    assert answer.status_code == 400
    assert all(text in answer.text for text in ("Stuck after must be a duration", "name=value.", 'value="gpu-1:8000"'))
    assert not Endpoint.objects.exists()


def test_saving_the_form_as_it_is_shown_changes_nothing_and_keeps_the_key(admin):
    typed = {
        "name": " pool ",
        "api_key": "hunter2",
        "replicas": "gpu-1:8000 gpu-1\r\n\r\nhttp://gpu-2:8000, gpu-3:8000",
        "min_ready": "2",
        "labels": "team = search\r\n",
        "launch": "vllm serve m \\\r\n -tp 2",
        "stuck_after": "90",
    }
    assert admin.post("/add-endpoint", typed).url == "/endpoints/pool"
    stored = Endpoint.objects.get()
    assert ([replica.node for replica in stored.spec.replicas], stored.spec.labels) == (
        ["gpu-1", None, None],
        {"team": "search"},
    )
    form = admin.get("/edit-endpoint/pool")
    assert "hunter2" not in form.text
    assert admin.post("/edit-endpoint/pool", form.context["form"].initial).status_code == 302
    saved = Endpoint.objects.get()
    assert (saved.settings, saved.credentials.api_key) == (stored.settings, "hunter2")


def test_add_node_hands_over_a_command_with_a_token_that_enrols(admin, client):
    command = admin.post("/add-node").context["commands"].installed
    token = command.split()[0].removeprefix("GPULSE_TOKEN=")
    body, headers = {"name": "new", "claim": "c" * 20}, {"Authorization": f"Bearer {token}"}
    assert client.post("/api/v1/enrol", body, content_type="application/json", headers=headers).status_code == 200


def test_a_receiver_is_added_by_form_and_its_address_is_never_shown(admin):
    admin.post("/receivers", {"name": "on-call", "webhook": "http://receiver.invalid/hunter2"})
    shown = admin.get("/receivers").text + admin.get("/api/v1/receivers").text
    assert (shown.count("on-call") > 1, "hunter2" in shown) == (True, False)


def test_metrics_are_prometheus_text_with_no_series_for_what_is_unknown(rig, admin):
    rig.node().gpus = [gpu(processes=[process(3)])]
    rig.endpoint('a "quoted" name')
    rig.run(10)
    samples = [
        sample for family in text_string_to_metric_families(admin.get("/metrics").text) for sample in family.samples
    ]
    values = {sample.name: sample.value for sample in samples}
    assert all(name.startswith("gpulse_") for name in values)
    assert (values["gpulse_gpu_memory_used_bytes"], values["gpulse_endpoint_probe_ttft_seconds"]) == (3 * GIB, 0.05)
    assert "gpulse_gpu_temperature_celsius" not in values


@given(used=st.integers(0, 90), held=st.lists(st.none() | st.floats(0, 90), max_size=3))
def test_the_memory_bar_always_adds_up_to_the_card(used, held):
    card = gpu(processes=[process(size, name=f"p{n}") for n, size in enumerate(held)], memory_used_bytes=used * GIB)
    assert sum(part.size_bytes for part in usage_by_process(card, {})) == card.memory_total_bytes
