"""Builds the `gpulse bench` command that reproduces a run from any machine."""

import shlex

from gpulse.capacity.models import Run


def command_for(run: Run) -> str | None:
    """Return the command line, or None for an upload, whose file may omit its prompts or flags."""
    if run.spec is None:
        return None
    plan, sweep = run.spec.plan, run.spec.plan.sweep
    flags: dict[str, str | float | None] = {
        "base-url": run.target_url,
        "backend": plan.backend,
        "endpoint": plan.route,
        "model": plan.model,
        "random-input-len": plan.input_len,
        "random-output-len": plan.output_len,
        "num-prompts": None if sweep else plan.num_prompts,
        "request-rate": plan.request_rate,
        "burstiness": None if plan.burstiness == 1 else plan.burstiness,
        "max-concurrency": plan.max_concurrency,
        "num-warmups": plan.num_warmups or None,
        "metric-percentiles": ",".join(f"{percentile:g}" for percentile in plan.percentiles),
        "sweep-start-rate": sweep.start_rate if sweep else None,
        "sweep-max-rate": sweep.max_rate if sweep else None,
        "sweep-step-seconds": sweep.step_seconds if sweep else None,
    }
    words = ["gpulse", "bench", *["--sweep"] * bool(sweep)]
    for name, value in flags.items():
        if value is not None:
            words += [f"--{name}", f"{value:.10g}" if isinstance(value, float) else str(value)]
    if plan.goodput:
        words += ["--goodput", *(f"{name}:{limit:.10g}" for name, limit in plan.goodput.limits.items())]
    return shlex.join([*words, "--save-result"])
