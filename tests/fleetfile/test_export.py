import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from endpoints.models import Endpoint
from endpoints.service import SaveResult
from gpulse.common.errors import InputError
from gpulse.core.models import Role
from gpulse.fleetfile.apply import apply_fleet
from gpulse.fleetfile.export import export_fleet
from gpulse.fleetfile.fleet_file import FleetFile, FleetSpec, read_fleet_file, read_uploaded_fleet
from gpulse.fleetfile.yaml_reader import YamlDocument, read_document
from gpulse.fleetfile.yaml_writer import comment, write_document
from tests.support.receivers import certificate_for_loopback

ROUTE = "/api/v1/fleet.yaml"
TRAPS = ["${HOME}", "$${HOME}", "$$", "${", "${A:-b}", "007", "1e3", "0x1f", "12:30", "no", "off", "null", "~", "<<"]
TRAPS += ["=", "a: b", "# c", "*d", "!e", "'", '"', "\\", "- f", "{g}", "```", "---", "x-y", "2026-01-01", "\u00e9"]
TRAPS += ["\u201cq\u201d", "a\u00a0b", "a\u200bb", "\ufeff", "\uffff", "\U0001f680", "a  b"]
line = st.lists(st.sampled_from(TRAPS), min_size=1, max_size=2).map("".join)
any_text = st.lists(st.integers(0, 0xD7FF).map(chr), max_size=4).map("".join)
labels = st.dictionaries(line, line, max_size=2)
period = st.sampled_from(["1s", "1.0005s", "90s", "1h"])
amount = st.floats(1e-9, 1e5)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | amount | line, lambda inner: st.lists(inner, max_size=2), max_leaves=3
)


def some(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def fixed(**values):
    return {name: st.just(value) for name, value in values.items()}


def named(kind):
    return st.dictionaries(line, kind, max_size=3).map(
        lambda found: [fields | {"name": n} for n, fields in found.items()]
    )


runpod = some(
    fixed(endpoint_id="0123", api_key="hush-1") | {"price_per_hour": amount},
    probe_input=st.dictionaries(line, any_json, max_size=2),
)
places = st.one_of(
    some(fixed(url="gpu-1:8000/v1"), **fixed(api_key="hush-2", headers={"X-Org": "hush-3"}, metrics_url="8002")),
    some(fixed(replicas=["a:1", {"url": "b:2", "node": "007"}]), **fixed(min_ready=2, url="gateway")),
    some({"runpod": runpod}),
    some({"ray_serve": some(fixed(dashboard_url="head:8265", token="hush-4"), application=st.just("true"))}),
    some({"kubernetes": some(fixed(selector={"app": "1"}, api_url="cluster", token="hush-5"), port=st.just(80))}),
)
features = some(
    labels=labels,
    model=line,
    expect=line,
    probe_prompt=st.lists(line | st.sampled_from("\n\r\t\x1b\x85\u2028"), min_size=1, max_size=4).map("".join),
    probe=st.sampled_from(["off", "passive"]),
    interval=period,
    allow_benchmarks=st.sampled_from([True, "billed"]),
    objectives=some(ttft=period, error_percent=st.floats(0, 100), percentile=st.floats(1, 99.99)),
    build=some(**fixed(vllm="0.10", cuda="12.10", targets="8.0 9.0")),
    launch=st.sampled_from(["", "vllm serve org/m --api-key hush-6 --served-model-name '${x} y'"]),
)
EMAIL = {"to": "a@b.c", "sender": "d@e.f", "host": "smtp", "port": 25, "username": "007", "password": "hush-7"}
TARGETS = {
    "webhook": {"url": "http://hooks/hush-8", "secret": "hush-9"},
    "slack": "https://slack/hush-10",
    "pagerduty": {"routing_key": "hush-11", "url": "https://eu/hush-12"},
    "alertmanager": {"url": "http://user:hush-13@am", "interval": "30s"},
    "email": EMAIL,
    "apprise": "ntfys://host/hush-14",
    "heartbeat": "http://beat/hush-15",
}
receiver = st.sampled_from(list(TARGETS)).flatmap(
    lambda kind: some(fixed(**{kind: TARGETS[kind]}), labels=labels, severity=st.just("info"))
)
tuning = some(
    enabled=st.booleans(),
    pending=period,
    overrides=st.lists(
        some({"labels": st.dictionaries(line, line, min_size=1, max_size=1)}, **fixed(severity="info")), max_size=2
    ),
)
window = some(
    fixed(start="12:30", duration="90m"),
    endpoint=line,
    labels=labels,
    **fixed(days="sat sun", timezone="Europe/Berlin"),
)
fleets = some(
    {"endpoints": named(st.builds(lambda place, extra: place | extra, places, features)), "receivers": named(receiver)},
    defaults=some(interval=period, stuck_after=period),
    alerts=some(
        pending=period,
        headroom_percent=st.floats(1, 90),
        rules=some(**{"endpoint-down": tuning}),
        maintenance=named(window),
    ),
    prices=some(
        currency=st.just("nok"),
        owner_labels=st.lists(line, max_size=2),
        rates=st.lists(some({"per_hour": amount}, gpu=line, labels=labels), max_size=2),
    ),
    nodes=st.tuples(some(fixed(dcgm="gpu-8"), interval=period), some(fixed(dcgm="gpu-9", name="1e3"))).map(list),
)


def store(fleet):
    return apply_fleet(FleetFile(None, FleetSpec.model_validate(fleet), YamlDocument()), prune=True)


def changes(file):
    return [
        item
        for prune in (False, True)
        for item in apply_fleet(file, prune=prune)
        if item.change != SaveResult.UNCHANGED
    ]


@settings(max_examples=40)
@given(fleets)
def test_an_export_holds_no_secret_and_is_taken_back_unchanged(db, fleet):
    try:
        store(fleet)
    except ValidationError:
        assume(False)
    exported = export_fleet()

    assert "hush" not in exported
    assert changes(read_uploaded_fleet(exported.encode())) == []
    assert export_fleet() == exported


@given(st.dictionaries(line | any_text, line | any_text, max_size=3))
def test_any_text_is_read_as_it_was_written(pairs):
    written = comment(" ".join(pairs)) + write_document({"pairs": pairs})
    assert read_document(written.encode(), {"HOME": "/root"}).value == {"pairs": pairs}


def test_the_file_says_what_a_fresh_install_needs_and_keeps_certificates_and_kubeconfigs(db, tmp_path):
    certificate_for_loopback(tmp_path)
    certificate = next(path for path in tmp_path.iterdir() if "BEGIN CERTIFICATE" in path.read_text())
    (tmp_path / "kubeconfig").touch()
    endpoints = [
        {
            "name": "chat",
            "url": "https://a",
            "api_key": "hush",
            "headers": {"X-Org": "hush"},
            "ca_file": certificate.name,
        },
        {"name": "embed", "kubernetes": {"selector": "a=b", "kubeconfig": "kubeconfig"}},
    ]
    path = tmp_path / "fleet.yaml"
    path.write_text(
        write_document(
            {"endpoints": endpoints, "receivers": [{"name": kind, kind: target} for kind, target in TARGETS.items()]}
        )
    )
    apply_fleet(read_fleet_file(path, {}))
    path.write_text(exported := export_fleet())

    for need in ("chat: api_key, headers.X-Org", f"embed: the file {tmp_path}/kubeconfig", "email: email.password"):
        assert f" {need}\n" in exported
    assert "hush" not in exported
    assert changes(read_fleet_file(path, {})) == changes(read_uploaded_fleet(exported.encode())) == []
    store({"endpoints": []})
    with pytest.raises(InputError, match="receiver alertmanager needs its url"):
        apply_fleet(read_fleet_file(path, {}))


def test_an_admin_applies_a_file_by_the_api_after_a_dry_run(as_role):
    admin, text = as_role(Role.ADMIN), "endpoints: [{name: chat, url: 'gpu-1:8000'}]"
    created = [{"what": "endpoint chat", "change": "created", "keys_dropped": False}]

    dry_run = admin.post(f"{ROUTE}?dry_run=true", text, "application/yaml").json()
    assert {"name": "url", "old": None, "new": '"http://gpu-1:8000"'} in dry_run["changes"][0].pop("fields")
    assert dry_run == {"dry_run": True, "changes": created}
    assert not Endpoint.objects.exists()
    assert admin.post(ROUTE, text, "application/x-www-form-urlencoded").json()["changes"] == created
    assert b"url: http://gpu-1:8000" in admin.get(ROUTE).content
    operator = as_role(Role.OPERATOR)
    assert (operator.get(ROUTE).status_code, operator.post(ROUTE, text, "application/yaml").status_code) == (403, 403)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("api_key: '${GPULSE_DATA_DIR}'", "expands no variables"),
        ("ca_file: ca.pem", "ca_file is taken only"),
        ("ray_serve: {dashboard_url: head, ca_file: ca.pem}", "ca_file is taken only"),
        ("kubernetes: {selector: a=b, kubeconfig: config}", "a kubeconfig is taken only"),
        ("objectives: {tttf: 1s}", "did you mean ttft"),
    ],
)
def test_the_api_reads_no_variable_and_no_file(as_role, setting, cause):
    text = f"endpoints:\n- {{name: a, url: a}}\n- {{name: b, url: b, {setting}}}"
    answer = as_role(Role.ADMIN).post(ROUTE, text, "application/yaml")

    assert answer.status_code == 400
    assert answer.json()["detail"].startswith("line 3: ")
    assert cause in answer.json()["detail"]
    assert not Endpoint.objects.exists()
