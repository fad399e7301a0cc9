"""The entry point of `gpulse bench`, which needs no server, database or tokenizer."""

import asyncio
import contextlib
import gc
import resource
import signal
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Sequence

from gpulse.bench import run as engine
from gpulse.bench.cli import compare
from gpulse.bench.cli.flags import ignored_flag_notices, parse_flags
from gpulse.bench.cli.inputs import access_of, pairs, url_of, with_dataset
from gpulse.bench.cli.plan import plan_of, unused_flag_notices
from gpulse.bench.cli.progress_bar import progress_display
from gpulse.bench.cli.saving import check_writable, queue_latencies, save
from gpulse.bench.cli.text import SECTIONS, run_lines, sweep_lines
from gpulse.bench.errors import BadInput, CannotStart
from gpulse.bench.load import Batch
from gpulse.bench.plan import Plan
from gpulse.bench.result import Result, Sweep
from gpulse.clients.access import Access
from gpulse.common.errors import InputError

_INTERRUPTED = 130


def run(arguments: Sequence[str]) -> int:
    """Run the subcommand in `arguments`, and return the exit status."""
    subcommand, *rest = arguments or [""]
    if subcommand in ("latency", "throughput", "startup", "mm-processor"):
        raise InputError(f"`vllm bench {subcommand}` runs a model itself; gpulse has serve, sweep and compare")
    try:
        if subcommand == "compare":
            return compare.run(rest)
        return _benchmark(parse_flags({"serve": rest, "sweep": ["--sweep", *rest]}.get(subcommand, arguments)))
    except BadInput as error:
        raise InputError(str(error)) from None


def _benchmark(flags: Namespace) -> int:
    plan, url, access = plan_of(flags), url_of(flags), access_of(flags)
    metrics, metadata = _metrics(flags, plan), pairs(flags.metadata, "--metadata")
    plan, dataset = with_dataset(flags, plan)
    if is_saved := flags.save_result or flags.append_result:
        check_writable(flags)
    for notice in (*ignored_flag_notices(flags), *unused_flag_notices(flags)):
        print(f"Note: {notice}", file=sys.stderr)
    last: deque[Batch] = deque(maxlen=1)
    local, stop = engine.LocalOptions(dataset, flags.insecure, flags.save_detailed, last.append), asyncio.Event()
    try:
        measured = asyncio.run(_measure(plan, url, access, local, stop, has_bar=not flags.disable_tqdm))
    except CannotStart as error:
        print(f"gpulse: {error}", file=sys.stderr)
        return _INTERRUPTED if stop.is_set() else 1
    try:
        if isinstance(measured, Sweep):
            print("\n".join(sweep_lines(measured, metrics)), flush=True)
        else:
            print("\n".join(run_lines(measured, metrics, queue_latencies(last[0], plan))), flush=True)
    finally:  # save even if printing fails, as when Ctrl-C has also ended a `tee`
        if is_saved:
            print(f"Saved {save(measured, last[0], plan, flags, metadata)}", file=sys.stderr)
    return _exit_code(measured)


def _metrics(flags: Namespace, plan: Plan) -> list[str]:
    given = flags.percentile_metrics or ("e2el" if plan.is_embedding else "ttft,tpot,itl")
    names = given.replace(",", " ").split()
    if unknown := [name for name in names if name not in SECTIONS]:
        raise InputError(f"--percentile-metrics has no {unknown[0]}; it takes {', '.join(SECTIONS)}")
    return names


async def _measure(
    plan: Plan, url: str, access: Access, local: engine.LocalOptions, stop: asyncio.Event, *, has_bar: bool
) -> Result | Sweep:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with contextlib.suppress(ValueError, OSError):  # the usual limit of 1024 open files would cap the concurrency
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    bar = progress_display(sys.stderr) if has_bar else None
    # Exempt the imported modules from garbage collection, or a full collection would add to some request's latency.
    gc.freeze()
    try:
        return await engine.run(plan, url, access, on_progress=bar.show if bar else None, stop=stop, local=local)
    finally:
        gc.unfreeze()
        if bar:
            bar.close()


def _exit_code(measured: Result | Sweep) -> int:
    if measured.partial:
        return _INTERRUPTED
    if isinstance(measured, Sweep):
        return 0 if measured.best else 1
    if not measured.completed:
        print(f"gpulse: every request failed: {measured.errors[0].message}", file=sys.stderr)
    return 0 if measured.completed else 1
