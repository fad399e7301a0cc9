"""The live pages of benchmarks: the list of runs, and one run."""

from urllib.parse import urlencode

from django.core.paginator import Paginator
from django.http import QueryDict
from pydantic import ValidationError

from gpulse.bench.result import Sweep
from gpulse.capacity.benchmarks.api import RunFilter, run_by_id
from gpulse.capacity.benchmarks.charts import charts_of
from gpulse.capacity.benchmarks.command import command_for
from gpulse.capacity.benchmarks.lifecycle import status_reason
from gpulse.capacity.benchmarks.results import result_of
from gpulse.capacity.benchmarks.settings_diff import describe_setup
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.views.benchmarks.curves import curves_of
from gpulse.dashboard.views.benchmarks.tables import latency_table, load_settings
from gpulse.dashboard.views.live_pages import Context, LivePage, Query

_PAGE_SIZE = 50


def _runs(fleet: Presenter, query: Query) -> Context:
    try:
        params = RunFilter(endpoint=query.get("endpoint", ""))
    except ValidationError:
        params = RunFilter()
    return {
        "title": "Benchmarks",
        "page": Paginator(params.runs(), _PAGE_SIZE).get_page(query.get("page")),
        "params": params,
        "query": QueryDict(urlencode(params.model_dump(exclude_defaults=True))),
    }


def _run(fleet: Presenter, query: Query, id: int) -> Context:
    measured = result_of(run := run_by_id(id))
    sweep = measured if isinstance(measured, Sweep) else None
    result = (measured.best and measured.best.result) if isinstance(measured, Sweep) else measured
    return {
        "title": f"Run {run.pk}",
        "run": run,
        "status_reason": status_reason(run, fleet.now),
        "sweep": sweep,
        "steps": sorted(sweep.steps, key=lambda step: step.rate) if sweep else [],
        "curves": curves_of(sweep) if sweep else [],
        "result": result,
        "latencies": latency_table(result) if result else None,
        "load": load_settings(run, measured).items(),
        "setup": {name: value for name, value in describe_setup(run).items() if value}.items(),
        "charts": charts_of(run, measured),
        "command": command_for(run),
    }


RUNS = LivePage("benchmarks/list.html", _runs)
RUN = LivePage("benchmarks/run.html", _run)
