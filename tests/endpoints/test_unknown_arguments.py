"""An endpoint's `launch` that takes arguments from an undefined variable gives no default in their place."""

import pytest

from endpoints.memory.restart_checks import check_restarts
from endpoints.snapshot_loader import load_snapshot
from endpoints.spec import EndpointSpec
from gpulse.diagnosis.launch import parse_command
from gpulse.diagnosis.launch_files.kubernetes import launch_of_container
from tests.support.rig import gpu, process


def stored(launch):
    return EndpointSpec(name="chat", url="http://gpu-1:8000", launch=launch).launch


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("vllm serve m $EXTRA_ARGS", "vllm serve m $UNKNOWN_ARGS"),
        ("vllm serve m ${EXTRA_ARGS} --served-model-name a", "vllm serve m --served-model-name a $UNKNOWN_ARGS"),
        ("vllm serve m --enforce-eager $EXTRA_ARGS", "vllm serve m --enforce-eager $UNKNOWN_ARGS"),
        ("vllm serve --model m $EXTRA_ARGS", "vllm serve m $UNKNOWN_ARGS"),
        ("vllm serve m --port=$PORT $EXTRA_ARGS", "vllm serve m $UNKNOWN_ARGS"),
        ("vllm serve $MODEL --max-num-seqs 8", "vllm serve --max-num-seqs 8"),
        ("vllm serve m -tp $GPUS", "vllm serve m $UNKNOWN_ARGS"),
        ("--max-num-seqs 8 $EXTRA_ARGS", "vllm serve --max-num-seqs 8 $UNKNOWN_ARGS"),
        ("MODEL_NAME=m\nVLLM_EXTRA_ARGS=$MORE", "vllm serve m $UNKNOWN_ARGS"),
        ("vllm serve m --port $PORT --api-key $KEY", "vllm serve m"),
        ("EXTRA_ARGS='-tp 2'\nvllm serve m $EXTRA_ARGS", "vllm serve m --tensor-parallel-size 2"),
    ],
)
def test_the_stored_command_says_that_arguments_are_unknown(launch, expected):
    assert stored(launch) == stored(expected) == expected
    assert parse_command(expected).is_complete == ("$" not in expected)


def test_a_pods_arguments_from_a_config_map_are_unknown():
    container = {"command": ["sh", "-c", "vllm serve m $EXTRA_ARGS"], "envFrom": [{"configMapRef": {"name": "args"}}]}
    assert not launch_of_container(container).is_complete


@pytest.mark.parametrize("more", ["", " $EXTRA_ARGS"])
def test_the_restart_check_cannot_tell_instead_of_assuming_the_default_utilization(rig, more):
    rig.node("gpu-1").gpus = [gpu("GPU-0", [process(60)])]
    rig.endpoint(node="gpu-1", launch=f"vllm serve org/model{more}")
    rig.run(20, 10)
    [row] = check_restarts(load_snapshot(rig.now), "")
    assert row.engine.occupant.tenant.settings_known == (not more)
    assert (row.verdict == "uncertain" and "undefined variable" in row.check.reason) == bool(more)
