"""`gpulse apply` with --server, --dry-run and --fail-on-drift."""

import pytest
from django.utils.timezone import now
from hypothesis import example, given, settings
from hypothesis import strategies as st

from endpoints.models import DiscoveryRule, Endpoint
from gpulse.cli import apply
from gpulse.clients.http import Response
from gpulse.common.errors import InputError
from gpulse.core.models import Role
from gpulse.fleetfile.upload import prepare_upload
from gpulse.fleetfile.yaml_reader import read_document
from tests.support.receivers import certificate_for_loopback

FLEET = """\
defaults: {interval: 5s}
nodes: [{name: gpu-1, amd: "gpu-1:5000"}]
discover: [{name: lab, agents: {}, settings: {api_key: "${KEY}"}}]
endpoints:
  - {name: chat, url: "gpu-1:8000", api_key: "${KEY}", labels: {team: search}}
receivers: [{name: ops, webhook: "http://localhost:9000/${HOOK}"}]
"""


@pytest.fixture(params=[None, "http://gpulse"], ids=["local", "remote"])
def run(request, as_role, tmp_path, monkeypatch, capsys):
    """Runs the command on a file's text, and returns its status and its lines."""
    admin = as_role(Role.ADMIN)

    def call_api(server, method, route, body, needs):
        response = admin.generic(method, f"/api/v1/{route}", body)
        return Response(response.status_code, response.content)

    monkeypatch.setattr(apply, "call_api", call_api)
    monkeypatch.setattr("gpulse.server.startup.open_database", lambda: None)
    monkeypatch.setenv("KEY", 'first"${HOME}')
    monkeypatch.setenv("HOOK", "hook-1")

    def run(text, check=False, prune=False):
        (path := tmp_path / "fleet.yaml").write_text(text)
        status = apply.run(path, request.param, dry_run=check, prune=prune, fail_on_drift=check)
        return status, capsys.readouterr().out.splitlines()

    return run


def test_a_dry_run_shows_each_changed_field_but_no_secret_and_exits_1_on_drift(run, monkeypatch):
    status, lines = run(FLEET, check=True)
    assert status == 1 and {"  + api_key: (a secret)", '  + url: "http://gpu-1:8000"'} <= set(lines)
    assert "first" not in str(lines) and "hook-1" not in str(lines)
    assert run(FLEET)[0] == run(FLEET, check=True)[0] == 0
    assert Endpoint.objects.get().credentials.api_key == 'first"${HOME}'

    monkeypatch.setenv("KEY", "second")
    monkeypatch.setenv("HOOK", "hook-2")
    edited = FLEET.replace("5s", "7s").replace("team: search", "tier: gold").replace("5000", "5001")
    status, lines = run(edited, check=True)
    assert status == 1
    assert sorted(lines) == sorted(
        [
            "updated   defaults",
            '  ~ interval: "5s" -> "7s"',
            "updated   node gpu-1",
            '  ~ amd: "http://gpu-1:5000" -> "http://gpu-1:5001"',
            "updated   discovery rule lab",
            "  ~ api_key: (a secret) -> (a new secret)",
            "updated   endpoint chat",
            '  - labels.team: "search"',
            "  ~ api_key: (a secret) -> (a new secret)",
            '  + labels.tier: "gold"',
            "updated   receiver ops",
            "  ~ webhook.url: (a secret) -> (a new secret)",
            "This was a dry run: nothing was changed.",
        ]
    )
    assert run(edited, check=True) == (status, lines)


def test_what_the_file_omits_is_drift_only_with_prune(run):
    run(FLEET)
    assert run("endpoints: []", check=True)[0] == 0
    Endpoint.objects.create(
        name="found",
        settings={"url": "http://localhost:1"},
        discovery_key="x",
        discovery_rule=DiscoveryRule.objects.get(),
        state_since=now(),
    )
    status, lines = run("endpoints: []", check=True, prune=True)
    assert "  warning: Without it, the endpoints that it found are not watched: found." in lines
    assert status == 1 and "removed   endpoint chat" in lines


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("endpoints:\n\n  - name: a\n    url: ${UNSET}", "line 4: the environment variable UNSET"),
        ("endpoints:\n- name: a\n  url: a\n  launch: ${LINES}\n\n  prob: off", "line 6: prob .* did you mean probe"),
        ("endpoints:\n- name: a\n  url: a\n  api_key: ${LINES}", "line 4: api_key must be one line"),
        ("x-a: &a\n  interval: soon\nendpoints:\n- {<<: *a, name: a, url: a}", "line 2: interval must be a duration"),
        ("endpoints:\n- {name: a, url: a}\n# b\n- {name: a, url: b}", "line 4: the name a is already used on line 2$"),
        ("endpoints:\n- {name: a, url: a, ca_file: none.pem}", "line 2: ca_file none.pem: no such file"),
        ("# nothing", "the file is empty"),
    ],
)
def test_an_error_names_the_line_in_the_file(run, monkeypatch, text, error):
    monkeypatch.setenv("LINES", "vllm serve org/model \\\n  --port 1")
    with pytest.raises(InputError, match=f"fleet.yaml[,:] {error}"):
        run(text)


def test_a_ca_file_is_read_beside_the_fleet_file(run, tmp_path):
    pem = certificate_for_loopback(tmp_path)[1].strip()
    cluster = "{api_url: 'localhost:1', ca_file: certificate.pem"
    status, _ = run(
        f"discover: [{{kubernetes: {cluster}}}, settings: {{ca_file: certificate.pem}}}}]\n"
        f"endpoints: [{{name: a, ca_file: certificate.pem, labels: {{ca_file: x}},"
        f" kubernetes: {cluster}, selector: a}}}}]"
    )
    spec = Endpoint.objects.get().spec
    assert (status, spec.ca, spec.kubernetes.ca, spec.labels) == (0, pem, pem, {"ca_file": "x"})


@pytest.mark.parametrize("run", ["http://gpulse"], indirect=True)
def test_a_kubeconfig_is_not_sent_and_the_error_says_what_to_give(run):
    with pytest.raises(
        InputError, match=r"fleet.yaml, line 2: .* the file is not sent.*give api_url, token and ca_file"
    ):
        run("discover:\n- kubernetes: {kubeconfig: ~/.kube/config}")


def test_a_server_can_start_without_a_file_that_fails_and_alerts_until_it_is_applied(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("gpulse.server.startup.open_database", lambda: None)

    def run(text):
        (path := tmp_path / "fleet.yaml").write_text(text)
        return apply.run(path, None, dry_run=False, prune=False, fail_on_drift=False, alert_on_error=True)

    with pytest.raises(InputError):  # a new install could tell nobody
        run("typo: 1")
    rig.node("gpu-1").send()
    assert run("nodes: [{name: gpu-1, dcgm: 'localhost:1'}]") == 0
    rig.run(10, 10)
    [incident] = rig.open()
    assert (incident.rule, incident.severity) == ("apply-failed", "warning")
    assert "fleet.yaml, line 1: " in incident.summary
    assert run("endpoints: []") == 0
    rig.run(10, 10)
    assert rig.open() == []


def test_a_crash_is_not_taken_for_drift(run, monkeypatch):
    monkeypatch.setattr("gpulse.fleetfile.yaml_reader.compose_documents", lambda *_: 1 / 0)
    assert run(FLEET, check=True) == (2, [])


@settings(max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from([*"${}\"'\\\n\r\t #:,`\0\x7f\x85\u00a0\u200b\u201c\u2028\U0001f680", "${A}"]), min_size=1)
)
@example(list("null"))
def test_any_value_of_a_variable_reaches_the_server_unchanged(tmp_path_factory, parts):
    path, value = tmp_path_factory.getbasetemp() / "upload.yaml", "".join(parts)
    path.write_text("a: ['${A}', '$${A}', ~]\nb: ${A}")
    sent = read_document(prepare_upload(path, {"A": value}).body, None).value
    assert sent == {"a": [value, "${A}", None], "b": value}
