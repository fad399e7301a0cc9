"""A FleetSnapshot holds every node's report. One that waits for the garbage collector doubles a worker's memory."""

import gc

import pytest

from endpoints.snapshot import EndpointView, FleetSnapshot
from gpulse.alerts.evaluation.evaluate import evaluate
from gpulse.alerts.incidents.charts import copy_charts
from gpulse.capacity.cost.gpu_time import record_if_due
from tests.support.rig import gpu


def snapshots_and_views():
    return sum(type(obj) in (FleetSnapshot, EndpointView) for obj in gc.get_objects())


@pytest.mark.parametrize("job", [evaluate, copy_charts, record_if_due])
def test_a_job_leaves_no_snapshot_to_the_garbage_collector(rig, job):
    node = rig.node()
    node.launch()
    rig.endpoint()
    rig.run(20)
    node.gpus = [gpu(status="lost")]
    rig.run(60)
    assert rig.open()
    gc.collect()
    gc.disable()
    try:
        before = snapshots_and_views()
        job(rig.now)
        assert snapshots_and_views() == before
    finally:
        gc.enable()
