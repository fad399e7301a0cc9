from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from endpoints.models import Endpoint, Replica
from endpoints.observations.observation import Observation
from endpoints.service import create_endpoint, update_endpoint
from endpoints.spec import EndpointSpec, Timing
from gpulse.alerts.models import Receiver
from gpulse.alerts.settings import AlertSettings
from gpulse.common.errors import InputError
from gpulse.core.audit import changes
from gpulse.core.models import Setting
from gpulse.fleetfile.apply import apply_fleet
from gpulse.fleetfile.endpoint_plan import EndpointPlan
from gpulse.fleetfile.fleet_file import read_fleet_file

FLEET = """\
defaults: {interval: 5s, probe_interval: 30s, stuck_after: 60s, start_timeout: 20m}   # a comment
alerts: {pending: 0s, group_wait: 10s}
endpoints:
  - name: chat
    url: http://gpu-1:8000/v1
    api_key: ${CHAT_KEY}
    engine: vllm
    node: gpu-1
    launch: vllm serve org/model --gpu-memory-utilization 0.9
    probe: off
    stuck_after: 1s
    labels: {team: café, rack: 007, paid: no}
  - name: pool
    url: http://gateway:4000
    replicas: [{url: "http://gpu-2:8000"}, {url: "http://gpu-3:8000"}]
    min_ready: 2
receivers:
  - {name: ops, webhook: "http://localhost:9000/hook"}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_fleet_file(path, {"CHAT_KEY": "0123: #x", "EMPTY": ""})

    return read


@pytest.fixture
def apply(db, read):
    return lambda content, **options: {item.what: item.change for item in apply_fleet(read(content), **options)}


def everything():
    return [list(model.objects.values()) for model in (Endpoint, Receiver, Setting)]


def test_a_file_is_applied_as_typed_and_applying_it_again_changes_nothing(apply):
    assert apply(FLEET)["endpoint pool"] == "created"
    chat, pool = Endpoint.objects.all()
    assert (chat.credentials.api_key, chat.spec.probe) == ("0123: #x", "off")
    assert chat.spec.labels == {"team": "café", "rack": "007", "paid": "no"}
    timing = chat.timing(Timing.load())
    assert (timing.interval.seconds, timing.stuck_after.seconds, AlertSettings.load().pending) == (5, 1, timedelta(0))
    assert [replica.url for replica in pool.replicas.filter(is_gateway=False)] == [
        "http://gpu-2:8000",
        "http://gpu-3:8000",
    ]
    before = everything()
    assert (set(apply(FLEET).values()), everything()) == ({"unchanged"}, before)


@pytest.mark.parametrize(
    "saved",
    [
        FLEET.encode("utf-8-sig"),
        FLEET.encode("utf-16"),
        FLEET.encode("utf-16-le"),
        FLEET.encode("cp1252"),
        FLEET.replace("\n", "\r\n"),
        FLEET.replace("\n", "  \n\n"),
        FLEET.replace("  ", "\u00a0\u00a0"),
        FLEET.replace("name: chat", "name: \u201cchat\u201d"),
        FLEET.replace("probe: off", "probe: false\n    model:"),
        FLEET.replace('{url: "http://gpu-2:8000"}', "gpu-2:8000"),
        "x-same: &same {engine: vllm, probe: auto}\n" + FLEET.replace("engine: vllm", "<<: *same"),
        f"---\n{FLEET}---\n",
        f"```yaml\n{FLEET}```\n",
    ],
    ids=lambda saved: "",
)
def test_a_file_as_people_save_it_means_the_same(read, saved):
    assert read(saved).fleet == read(FLEET).fleet


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("alerts: {", "prices: {rates: [{per_hour: 2,49}]}\nalerts: {", "line 2: inside {...} a comma ends a value"),
        ("    node:", "\tnode:", "line 8: YAML does not allow a tab"),
        ("    node:", "   node:", "line 8: this is not valid YAML"),
        ("node: gpu-1", "node gpu-1", "line 8: this is not valid YAML"),
        ("node: gpu-1", "node: 'gpu-1", "line 8: this is not valid YAML"),
        ("node: gpu-1", "engine: vllm", "line 8: engine is given twice"),
        ("api_key:", "apikey:", "line 6: apikey is not a known setting; did you mean api_key"),
        ("${CHAT_KEY}", "${MISSING}", "line 6: the environment variable MISSING is not set"),
        ("${CHAT_KEY}", "${EMPTY}", "line 6: the environment variable EMPTY is not set, or is empty"),
        ("${CHAT_KEY}", "!!python/name:os.system", "line 6: tags are not supported; quote"),
        ("${CHAT_KEY}", "*hunter2", "line 6: this alias refers to no anchor above it; quote"),
        (
            '"http://localhost:9000/hook"',
            "${CHAT_KEY}",
            r"line 18: inside \{...\} or \[...\], put a variable in quotes",
        ),
        ("interval: 5s", "interval: soon", "line 1: interval must be a duration"),
        ("probe: off", "probe: sometimes", "line 10: probe must be 'auto'"),
        ("utilization 0.9", "utilization 90", "line 9: launch .*is 90, but must be a fraction"),
        ("min_ready: 2", "min_ready: 3", "line 13: .* has min_ready 3, but only 2"),
        ("min_ready: 2", "runpod: {endpoint_id: a}", "line 13: .* has both runpod and replicas"),
        ("http://gpu-3:8000", "gpu-3:eighty", "line 15: url is not a valid URL"),
        ("name: pool", "name: chat", "line 13: the name chat is already used on line 4"),
        ("- name: pool\n    url", "- url", "line 13: name is required"),
        ("receivers:", "---\nreceivers:", "line 18: a second document"),
        (', webhook: "http://localhost:9000/hook"', "", "line 18: the receiver ops is new, so it needs a webhook"),
        (FLEET, "- chat", "line 1: the file must hold the sections"),
        (FLEET, "# nothing", "the file is empty"),
        (FLEET, "a: &a [*a]", "nested more than 20 deep"),
        (FLEET, "\x7fELF\x02\x01", "this is not text"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_changes_nothing_and_names_the_line(apply, good, bad, message):
    apply("endpoints: [{name: old, url: old}]")
    before = everything()
    with pytest.raises(InputError, match=f"fleet.yaml.*{message}"):
        apply(FLEET.replace(good, bad), prune=True)
    assert everything() == before


def test_a_name_may_hold_an_emoji(apply):
    assert apply("endpoints: [{name: \U0001f469\u200d\U0001f4bb, url: x}]") == {
        "endpoint \U0001f469\u200d\U0001f4bb": "created"
    }


def test_a_partial_section_changes_only_what_it_names(apply):
    apply(FLEET)
    apply("defaults: {start_timeout: 30m}")
    assert (Timing.load().interval.seconds, Timing.load().start_timeout.seconds) == (5, 1800)


def test_dropping_a_key_for_a_new_host_is_said(apply):
    apply(FLEET)
    assert "keys dropped" in apply("endpoints: [{name: chat, url: 'gpu-9:8000'}]")["endpoint chat"]


def test_a_dry_run_says_what_would_change_and_changes_nothing(apply):
    assert apply(FLEET, dry_run=True)["receiver ops"] == "created"
    assert everything() == [[], [], []]


def test_what_a_file_leaves_out_stays_secrets_included_unless_it_is_pruned(apply):
    apply(FLEET)
    smaller = "endpoints: [{name: chat, url: 'gpu-1:8000'}]\nreceivers: [{name: ops}]"
    assert apply(smaller) == {"endpoint chat": "updated", "receiver ops": "unchanged"}
    assert (Endpoint.objects.count(), Timing.load().interval.seconds) == (2, 5)
    assert apply(smaller, prune=True)["endpoint pool"] == "removed"
    assert (Endpoint.objects.get().credentials.api_key, Timing.load()) == ("0123: #x", Timing())


def many(count, port):
    return "endpoints:\n" + "".join(f"  - {{name: e{n}, replicas: ['a{n}:{port}', 'b{n}:1']}}\n" for n in range(count))


def test_the_queries_of_an_audited_apply_do_not_grow_with_the_endpoints(apply):
    def queries(count):
        Endpoint.objects.all().delete()
        with CaptureQueriesContext(connection) as captured:
            for port in (1, 2):
                with changes.recording() as recording:
                    apply(many(count, port))
                assert len(recording.changes()) == count
        return len(captured)

    assert queries(20) == queries(2)


def test_a_replica_that_is_listed_again_gets_its_old_row_back(apply):
    apply(many(1, 1))
    first = set(Replica.objects.values_list("pk", "url"))
    apply(many(1, 2))
    assert Replica.objects.exclude(retired_at=None).get().url == "http://a0:1"
    apply(many(1, 1))
    assert set(Replica.objects.filter(retired_at=None).values_list("pk", "url")) == first


@pytest.fixture
def meanwhile(monkeypatch):
    """Run a function after `apply` has made its plan, and before it writes."""

    def schedule(interfere):
        write = EndpointPlan.write
        monkeypatch.setattr(EndpointPlan, "write", lambda plan: (interfere(), write(plan)))

    return schedule


def test_a_key_that_is_stored_during_an_apply_is_not_sent_to_the_files_host(apply, meanwhile):
    apply("endpoints: [{name: chat, url: 'gpu-1:8000'}]")
    meanwhile(lambda: update_endpoint(Endpoint.objects.get(), EndpointSpec(name="chat", url="gpu-2:1", api_key="k")))
    assert "keys dropped" in apply("endpoints: [{name: chat, url: 'gpu-1:8000'}]")["endpoint chat"]
    assert Endpoint.objects.get().credentials.api_key == ""
    assert Replica.objects.get(retired_at=None).url == "http://gpu-1:8000"


def test_endpoints_that_are_added_and_removed_during_an_apply_end_up_as_the_file_says(apply, meanwhile):
    apply(many(1, 1))
    meanwhile(lambda: (Endpoint.objects.get().delete(), create_endpoint(EndpointSpec(name="e1", url="other:1"))))
    assert apply(many(2, 2)) == {"endpoint e0": "created", "endpoint e1": "updated"}
    assert Replica.objects.filter(retired_at=None).count() == 4


def test_what_is_recorded_during_an_apply_is_kept(apply, meanwhile):
    apply(many(1, 1))
    observation = Observation(healthy_at=timezone.now())

    def record():
        Replica.objects.update(observation_json=observation.model_dump_json())
        Endpoint.objects.update(traits={"version": "1"})

    meanwhile(record)
    apply(many(1, 2))
    assert Replica.objects.get(url="http://b0:1").observation == observation
    assert Endpoint.objects.get().traits == {"version": "1"}
