"""The agent by HTTP, then by Celery, then over a soak. tools/perf/agent.py runs one case at a time, and has more."""

from collections.abc import Iterator

from tools.perf.agent import Case, cost, soak
from tools.perf.load.figures import Figure
from tools.perf.load.options import Options


def agent(options: Options) -> Iterator[Figure]:
    for celery in (False, True):
        yield from cost(Case(celery), options.seconds or 60)
    yield from soak(Case(celery=True), options.seconds or 120)
