import pytest

from gpulse.core.models import Role
from gpulse.protocol.report import OomKillEvent, ProcessOwner, XidEvent
from tests.support.rig import gpu, process

JOB = ProcessOwner(pid=7, name="python train.py", user="ada", slurm_job="4711")


def happen(rig, node, kind=XidEvent, age=0, **fields):
    fields = {"gpu_uuid": "GPU-0"} | fields
    node.events.append(kind(id=f"event-{len(node.events)}", at=rig.now.timestamp() - age, **fields))
    rig.run(10, step=10)


@pytest.fixture
def engine(rig, node):
    engine = node.launch()
    node.gpus[0] = gpu(processes=[process(60, engine)])
    rig.endpoint()
    rig.run(20, step=10)
    return engine


def test_a_hardware_xid_and_what_follows_it_are_one_critical_incident_with_its_action(rig, node, engine):
    for xid in (48, 63, 45, 154):
        happen(rig, node, xid=xid)
    [incident] = rig.open()
    assert (incident.rule, incident.severity, incident.gpu, incident.took_down) == (
        "xid",
        "critical",
        "GPU-0",
        ["chat"],
    )
    assert "Xid 48: a double-bit" in incident.summary
    assert "reset it" in incident.fix
    assert "Xid 154" in incident.evidence[-1]


def test_an_xid_resolves_only_once_the_card_reads_again(rig, node, show):
    happen(rig, node, xid=79)
    assert ("xid", "hardware-fault", "critical") in show(900, 300, status="lost")
    assert show() == []


@pytest.mark.parametrize(
    "fields",
    [
        {"xid": 45},
        {"xid": 154},
        {"xid": 145, "fatal": False},
        {"xid": 79, "age": 3600},
        {"xid": 12028, "nvswitch": True, "fatal": False, "gpu_uuid": None},
    ],
)
def test_a_follow_on_a_harmless_or_an_old_xid_opens_nothing(rig, node, fields):
    happen(rig, node, **fields)
    assert rig.ever() == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"xid": 92}, ("xid", "warning")),
        ({"xid": 145}, ("xid", "warning")),
        ({"xid": 145, "fatal": True}, ("xid", "critical")),
        ({"xid": 143, "gpu_uuid": None, "pci_address": "0000:3b:00"}, ("xid", "critical")),
        ({"xid": 31}, ("xid", "info")),
        ({"xid": 20034, "nvswitch": True, "fatal": True, "gpu_uuid": None}, ("sxid", "critical")),
    ],
)
def test_an_xid_is_as_grave_as_its_class(rig, node, fields, expected):
    happen(rig, node, **fields)
    assert [(incident.rule, incident.severity) for incident in rig.open()] == [expected]


def test_the_process_in_xid_119_is_only_the_caller(rig, node):
    happen(rig, node, xid=119, owner=JOB)
    [incident] = rig.open()
    assert (incident.severity, "train.py" in incident.summary) == ("critical", False)
    assert "only the caller" in incident.evidence[-1]


@pytest.mark.parametrize("fields", [{"xid": 31}, {"kind": OomKillEvent, "line": "Memory cgroup out of memory"}])
def test_an_applications_fault_is_its_owners_and_not_its_neighbours(rig, node, engine, as_role, fields):
    for owner in (JOB, JOB.model_copy(update={"pid": 8}), ProcessOwner(pid=101, engine_id=engine.id)):
        happen(rig, node, owner=owner, **fields)
    job, own = sorted(rig.open(), key=lambda incident: incident.pk)
    assert (job.severity, job.endpoint, job.took_down, own.severity, own.endpoint) == ("info", None, [], "info", "chat")
    assert "user ada, Slurm job 4711" in job.summary
    assert "Slurm job 4711" in as_role(Role.VIEWER).get("/nodes/gpu-1").text.partition("Recent events")[2]


def test_an_oom_kill_clears_in_time_but_not_while_its_node_is_silent(rig, node):
    happen(rig, node, OomKillEvent)
    node.is_reporting = False
    rig.run(900, step=300)
    [incident] = rig.open("oom-kill")
    node.is_reporting = True
    rig.run(10, step=10)
    incident.refresh_from_db()
    assert incident.closed_as == "expired"


def test_kills_from_before_the_node_was_watched_open_nothing(rig, show):
    assert show(host={"oom_kills": 40}) == []
