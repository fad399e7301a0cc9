"""Workers stopped hearing from each other. Where the log also shows why one of them died, that comes first."""

from gpulse.diagnosis.causes.base import Case, Cause, Proof, Rank, Sign, Stage
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.logs.scan import Hit

_STALLED = "Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: {_running:int} reqs"


def _has_work(hit: Hit, stage: Stage) -> bool:
    return hit.values["_running"] != 0


def _hang(case: Case) -> Advice:
    if case.saw("broadcast block") and len(case.notations) == 1:
        return Advice(
            "At start-up this can be a long compile, so wait. Otherwise dump each worker's stack with `py-spy dump`,"
            " look in dmesg for an Xid, and restart it.",
            levers=["enforce-eager", "disable-custom-all-reduce"],
        )
    return Advice(
        "Restart it. To learn why it hung, first dump each worker's stack with `py-spy dump`, and look in"
        " dmesg for an Xid.",
        levers=["enforce-eager", "disable-custom-all-reduce"],
    )


CAUSES = [
    Cause(
        "nccl-failure",
        "Its GPUs could not communicate through NCCL.",
        [
            "NCCL error<:| in|,>",
            "nccl<SystemError|InternalError|RemoteError|UnhandledCudaError|InvalidUsage|InvalidArgument>",
            "Watchdog caught collective operation timeout",
            "NCCL communicator was aborted",
            "ProcessGroupNCCL's watchdog got stuck",
            "Some NCCL operations have failed or timed out",
            "NCCL WARN <socketStartConnect|socketPollConnect|socketProgress|Bootstrap : no socket|Connect to>",
            Sign("NCCL WARN Error while attaching", Proof.UNLESS_IT_GOES_ON),
            "Got completion from peer ... with <error|status>",
            "DistBackendError",
            "DistNetworkError",
            "DistStoreError",
            "Gloo connectFullMesh failed",
            "The client socket has timed out after",
            Sign("NCCL WARN Call to ibv_<modify_qp|reg_mr|create_cq|create_qp>", Proof.UNLESS_IT_GOES_ON),
            Sign("NCCL WARN <Cuda failure|Call to|Error>", Proof.IF_IT_FAILS),
        ],
        Advice(
            "Read every rank's log: one that died makes the others fail this way. Else check that the nodes reach each"
            " other on the interface that NCCL_SOCKET_IFNAME names, and that /dev/shm is large. On one machine, try"
            " NCCL_P2P_DISABLE=1. More logging names the failing call.",
            environment={"NCCL_DEBUG": "INFO"},
        ),
        rank=Rank.SYMPTOM,
        explains=["engine-hang"],
        hints=["nccl", "gloo", "Connection closed by peer"],
        counts_as_a_warning=True,
    ),
    Cause(
        "engine-hang",
        "The engine stopped making progress.",
        [
            "Engine iteration timed out",
            "asyncio_timeout(ENGINE_ITERATION_TIMEOUT_S)",
            "RPC call to ... timed out",
            "No heartbeat received from MQLLMEngine",
            "Watchdog timeout",
            "Server couldn't get a response from detokenizer",
            "RayChannelTimeoutError",
            "Didn't receive health check response for replica",
            Sign("No available shared memory broadcast block found in", Proof.UNLESS_IT_GOES_ON, times=2),
            Sign("No available block found in {_:int} second", Proof.UNLESS_IT_GOES_ON, times=2),
            Sign(_STALLED, Proof.UNLESS_IT_GOES_ON, when=_has_work, times=3),
        ],
        _hang,
        rank=Rank.SYMPTOM,
        explains=["probe-killed-startup"],
        counts_as_a_warning=True,
    ),
]
