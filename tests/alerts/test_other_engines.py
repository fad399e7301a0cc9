import pytest

from gpulse.clients.health_check import ServerIdentity
from tests.support.rig import gpu, process

VGPU = {"total_mib": 24576, "reserved_mib": 2949}


@pytest.fixture
def node(rig):
    return rig.node()


def sglang(node, fraction=None, flags=None, **fields):
    flags = ({"mem-fraction-static": str(fraction)} if fraction else {}) | (flags or {})
    return node.launch(kind="sglang", version="0.9.5", flags=flags, **fields)


def tgi(node, **fields):
    return node.launch(kind="tgi", version="3.3.7", **fields)


NORMAL = {
    "holding more than its fraction": lambda node: gpu(processes=[process(76, sglang(node, 0.7))]),
    "a neighbour": lambda node: gpu(processes=[process(48, sglang(node, 0.85)), process(30, pid=7)]),
    "fractions that add up to over 1": lambda node: gpu(
        processes=[process(40, node.launch(0.5)), process(34, sglang(node, 0.8, port=1)), process(4, tgi(node, port=2))]
    ),
    "reserved memory": lambda node: gpu(processes=[process(20, sglang(node, 0.85))], **VGPU),
    "no fraction": lambda node: gpu(processes=[process(78, sglang(node))]),
    "a capped pool": lambda node: gpu(processes=[process(30, sglang(node, 0.99, {"max-total-tokens": "9000"}))]),
    "over 0.95 of a large card": lambda node: gpu(processes=[process(270, sglang(node, 0.96))], total_mib=288_000),
    "tgi's default": lambda node: gpu(processes=[process(20, tgi(node))], **VGPU),
    "tgi at 1.0": lambda node: gpu(processes=[process(74, tgi(node, flags={"cuda-memory-fraction": "1.0"}))]),
}


@pytest.mark.parametrize("case", NORMAL)
def test_what_would_be_wrong_for_vllm_is_normal_for_them(rig, node, case):
    node.gpus = [NORMAL[case](node)]
    rig.run(60)
    assert rig.ever() == []


def test_too_high_a_static_fraction_is_flagged_in_sglangs_own_terms_and_the_advice_resolves_it(rig, node):
    engine = sglang(node, 0.98)
    node.gpus = [gpu(processes=[process(78, engine)])]
    rig.run(40)
    [incident] = rig.open()
    assert (incident.cause, incident.snippet) == ("low-headroom", "--mem-fraction-static 0.84")
    assert not any(word in str(vars(incident)) for word in ("vLLM", "gpu-memory-utilization"))
    node.end(engine)
    node.gpus = [gpu(processes=[process(70, sglang(node, 0.84, age=0))])]
    rig.run(10)
    assert rig.open("memory-mismatch") == []


def test_tgi_is_flagged_only_when_its_wiggle_room_is_taken_away(rig, node):
    node.gpus = [gpu(processes=[process(78, tgi(node, environment={"TGI_WIGGLE_ROOM": "0.99"}))])]
    rig.run(40)
    assert [(found.cause, found.snippet) for found in rig.open()] == [("low-headroom", "--cuda-memory-fraction 0.9")]


def test_a_vllm_beside_them_is_still_judged(rig, node):
    node.gpus = [gpu(processes=[process(50, node.launch(0.9)), process(20, sglang(node, 0.6, port=1))])]
    rig.run(40)
    assert rig.ever() == [("memory-mismatch", "will-not-restart")]


@pytest.mark.parametrize("identity", [None, ServerIdentity(engine="sglang", version="0.9.5")])
@pytest.mark.parametrize(
    ("launch", "snippets"),
    [
        ("python -m sglang.launch_server --model-path m --mem-fraction-static 0.99", ["--mem-fraction-static 0.84"]),
        ("python -m sglang.launch_server --model-path m --mem-fraction-static 0.9", []),
        ("text-generation-launcher --model-id m --cuda-memory-fraction 1.0", []),
    ],
)
def test_a_launch_that_is_only_written_down_is_judged_too(rig, node, launch, snippets, identity):
    node.gpus = [gpu()]
    rig.endpoint(node="gpu-1", launch=launch).identity = identity
    rig.run(60)
    assert [incident.snippet for incident in rig.open("memory-mismatch")] == snippets


def test_their_versions_are_not_read_as_vllms_but_their_builds_are_judged(rig, node):
    node.gpus = [gpu(compute_capability="12.0")]
    sglang(node, listening=False, architecture="Gemma4ForConditionalGeneration")
    rig.run(10)
    assert rig.ever() == []
    sglang(node, port=1, listening=False, torch_version="2.6.0+cu124", cuda_version="12.4")
    rig.run(10)
    [incident] = rig.open()
    assert (incident.cause, "vLLM 0.9.5" in str(incident.evidence)) == ("gpu-arch-unsupported", False)
