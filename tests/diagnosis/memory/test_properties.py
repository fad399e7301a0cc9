from dataclasses import replace

import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from gpulse.common.sizes import GIB
from gpulse.diagnosis.budget import MemoryHolder
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, parse_command
from gpulse.diagnosis.memory.advice import rank_options
from gpulse.diagnosis.memory.breakdown import build_breakdown
from gpulse.diagnosis.memory.config import read_shape
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.evidence import AssignedGpu, LaunchEvidence
from gpulse.diagnosis.memory.fit import predict
from gpulse.diagnosis.memory.fit_request import predict_fit
from gpulse.diagnosis.memory.gpus import KNOWN_GPUS, sized_device
from gpulse.diagnosis.memory.restart_check import check_restart
from gpulse.diagnosis.memory.results import memory_out
from gpulse.diagnosis.memory.shape import ShapeError
from gpulse.diagnosis.memory.sizing import LaunchScenario
from gpulse.diagnosis.memory.startup_log import read_log
from tests.diagnosis.memory.models import LLAMA
from tools.perf.fit import SHAPES

shapes = st.sampled_from(sorted(SHAPES)).map(lambda name: read_shape(SHAPES[name]))
versions = st.sampled_from(["0.7.3", "0.8.5", "0.11.0", "0.19.0", "0.23.0", "0.32.0", "0.35.0", "0.35.0"])
launches = st.builds(
    lambda flags, engine: Launch(engine=engine).changed(flags),
    st.fixed_dictionaries(
        {},
        optional={
            "gpu-memory-utilization": st.sampled_from([0.3, 0.8, 0.9, 0.97, 1.0]),
            "max-model-len": st.sampled_from([2048, 32768, 10**6]),
            "tensor-parallel-size": st.sampled_from([2, 3, 8]),
            "pipeline-parallel-size": st.just(2),
            "data-parallel-size": st.just(2),
            "kv-cache-dtype": st.just("fp8"),
            "quantization": st.sampled_from(["fp8", "awq"]),
            "enforce-eager": st.just(True),
        },
    ),
    st.sampled_from(["vllm", "vllm", "vllm", "vllm", "sglang", "tgi"]),
)
devices = st.builds(
    lambda gpu, gib: replace(gpu, others=[MemoryHolder("another", gib * GIB)] * bool(gib)),
    st.sampled_from(KNOWN_GPUS),
    st.sampled_from([0, 0, 1, 6, 30]),
)
figures = st.floats(-5, 90).map(lambda size: f"{size:.2f}")
log_lines = st.lists(
    st.builds(
        lambda rank, line, figure, other: f"{rank}{line.format(figure, other, round(abs(float(figure)) * 5000))}",
        st.sampled_from(["", "", "(Worker_PP0 pid=1) ", "(Worker_PP1 pid=2) ", "(Worker_TP1 pid=3) "]),
        st.sampled_from(
            [
                "Model loading took {0} GiB",
                "Available KV cache memory: {0} GiB",
                "GPU KV cache size: {2:,} tokens",
                "# GPU blocks: {2}",
                "Free memory on device ({0}/{1} GiB)",
                "Actual usage is {0} GiB for consumed memory, {1} GiB for peak activation",
                "non_torch_memory takes {0}GiB; PyTorch activation peak memory takes {1}GiB",
                "Graph capturing finished in 3 secs, took {0} GiB",
                "reduced from 262144 to {2} to fit in available GPU memory ({0} GiB",
                "gpu_memory_utilization={0}",
            ]
        ),
        figures,
        figures,
    ),
    max_size=7,
)
gpus = st.builds(
    lambda device, share, is_attributed: AssignedGpu(
        replace(device, basis=FigureBasis.MEASURED) if share else device,
        share and round(share * max(0, device.usable_bytes - device.others_bytes)),
        is_attributed,
    ),
    devices,
    st.none() | st.floats(0.01, 1),
    st.booleans(),
)


def assert_adds_up(ranks):
    for rank in ranks:
        assert all(line.gib >= 0 for line in rank.lines)
        assert rank.total_gib is None or sum(line.gib for line in rank.lines) == pytest.approx(rank.total_gib)


@given(shapes, launches, versions, devices)
def test_a_prediction_adds_up_and_a_recommended_setting_passes_fit(shape, launch, version, device):
    answer = predict_fit(shape, launch, version, [device], ConfigFormat.FLAGS)
    assert_adds_up(answer.ranks)
    assert answer.kv_tokens.low <= answer.kv_tokens.expected <= answer.kv_tokens.high
    for item in filter(None, [answer.fix, *answer.advice]):
        if item.change and (item is answer.fix or item.verdict == "starts"):
            pasted = parse_command(item.change.replace(" ... ", " vllm serve ") + " vllm serve" * (not item.settings))
            changed = launch.changed(pasted.flags, pasted.environment)
            assert predict_fit(shape, changed, version, [device], ConfigFormat.FLAGS).verdict == "starts", item


def assert_claims_no_more_than_the_gpu(result):
    largest_gib = max((rank.total_gib or 0 for rank in result.ranks), default=0)
    if largest_gib and result.limiting_rank is not None:
        largest_gib = result.ranks[result.limiting_rank].total_gib or largest_gib
    for item in result.advice:
        assert not largest_gib or abs(item.frees_gib) <= largest_gib, item
        assert 0 < item.settings.get("gpu-memory-utilization", 1) <= 1, item
        assert not largest_gib or item.settings.get("kv-cache-memory-bytes", 0) < largest_gib * GIB, item


explicit_caches = st.sampled_from(
    [{}, {}, {}, {"kv-cache-memory-bytes": 8 * GIB}, {"kv-cache-memory-bytes": 300 * GIB}]
)


@seed(1)
@given(shapes, launches, explicit_caches, versions, st.lists(devices, min_size=1, max_size=2), st.integers(1, 2))
@settings(max_examples=120)
def test_no_advice_of_fit_claims_more_memory_than_the_gpu_has(shape, launch, cache, version, devices, count):
    assume(len({bool(device.gfx_target) for device in devices}) == 1)
    launch, devices = launch.changed(cache), devices * count
    result = predict_fit(shape, launch, version, devices, ConfigFormat.FLAGS)
    assert_adds_up(result.ranks)
    assert_claims_no_more_than_the_gpu(result)
    for option in rank_options(predict(LaunchScenario(shape, launch, version, devices))):
        if option.result and option.result.verdict == "starts":
            after = option.result.likely
            for plan in after.ranks:
                assert plan.weights + after.kv_bytes(plan) <= plan.device.usable_bytes - plan.device.others_bytes


@seed(1)
@given(
    st.none() | shapes, launches, versions, devices, st.floats(0.05, 0.8), st.floats(-0.1, 0.9), st.integers(1, 10**6)
)
@settings(max_examples=120)
def test_no_advice_of_a_breakdown_claims_more_memory_than_the_gpu_has(
    shape, launch, version, device, weights_share, kv_share, tokens
):
    usable_gib = device.usable_bytes / GIB
    lines = [
        f"Model loading took {weights_share * usable_gib:.2f} GiB",
        f"Available KV cache memory: {kv_share * (1 - weights_share) * usable_gib:.2f} GiB",
        *[f"GPU KV cache size: {tokens:,} tokens"] * (kv_share > 0),
    ]
    evidence = LaunchEvidence(launch, version, shape, read_log(lines), [AssignedGpu(device)])
    assert_claims_no_more_than_the_gpu(memory_out(build_breakdown(evidence), ConfigFormat.FLAGS))


@given(shapes, launches, versions, st.integers(8, 200), st.integers(1, 100))
def test_more_memory_never_fits_less(shape, launch, version, gib, more):
    # The engines raise these defaults on large gpus, which is a change of settings.
    launch = launch.changed({"max-num-seqs": 256, "max-num-batched-tokens": 4096})
    launch = launch.changed({"gpu-memory-utilization": launch.utilization or 0.9})
    gpu = replace(sized_device(gib * GIB), capability="8.9")
    gpus = (gpu, replace(gpu, total_bytes=gpu.total_bytes + more * GIB))
    small, large = (predict(LaunchScenario(shape, launch, version, [device] * launch.gpu_count)) for device in gpus)
    order = ["will-not-start", "uncertain", "starts"]
    assert large.likely.blocks >= small.likely.blocks
    assert order.index(large.verdict) >= order.index(small.verdict)


@given(st.none() | shapes, launches, st.none() | versions, log_lines, st.lists(gpus, max_size=2))
@settings(max_examples=400)
def test_any_subset_of_any_evidence_gives_lines_that_add_up_to_the_gpu(shape, launch, version, lines, gpus):
    breakdown = build_breakdown(LaunchEvidence(launch, version, shape, read_log(lines), gpus))
    for rank in breakdown.ranks:
        assert rank.device is None or sum(line.size_bytes for line in rank.lines) == rank.device.total_bytes
    assert_adds_up(memory_out(breakdown, ConfigFormat.FLAGS).ranks)
    assert all(check_restart(breakdown.reconstruction, target).reason for target in (None, "0.35.0"))


@given(
    st.dictionaries(
        st.sampled_from(
            sorted(
                {key for config in SHAPES.values() for key in config | config.get("text_config", {})} - {"model_type"}
            )
        ),
        st.none()
        | st.booleans()
        | st.integers(-1, 10**7)
        | st.floats()
        | st.text(max_size=3)
        | st.lists(st.integers()),
        max_size=4,
    )
)
@settings(max_examples=400)
def test_any_config_gives_an_answer_or_a_named_error(changes):
    try:
        shape = read_shape(LLAMA | changes)
    except ShapeError as error:
        assert any(name in str(error) for name in changes)
    else:
        assert_adds_up(predict_fit(shape, Launch(), None, [KNOWN_GPUS[0]], ConfigFormat.FLAGS).ranks)
