"""What an engine adapter offers. One that inherits from it has to write only where its server differs."""

from enum import StrEnum
from typing import Protocol

from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.http import Response
from gpulse.clients.metrics import Metrics


class Health(StrEnum):
    OK = "ok"
    LOADING = "loading"
    UNCLEAR = "unclear"  # something answers, but will not say whether it is well: a wrong key or path
    FAILING = "failing"
    UNREACHABLE = "unreachable"
    OFFLINE = "offline"  # we are, so nothing is known of the server


class EngineAdapter(Protocol):
    name: str
    # Whether a token costs its owner nothing, so that `probe: auto` may generate.
    self_hosted: bool
    # Must neither generate, nor load a model, nor cost money.
    health_path: str
    # Whether one long batch or a burst of requests can keep it silent (see `is_silent`) for longer than `stuck_after`.
    may_time_out_under_load: bool = True

    async def detect(self, survey: RouteFetcher) -> bool: ...

    async def version(self, survey: RouteFetcher) -> str | None:
        return None

    async def models(self, survey: RouteFetcher) -> list[object]:
        """Their names, the one to probe first."""
        return [model.get("id") for model in await survey.models() or []]

    async def loads_on_demand(self, survey: RouteFetcher) -> bool:
        """Whether a request loads its model, or keeps it loaded."""
        return False

    async def metrics(self, survey: RouteFetcher) -> Metrics | None:
        return None

    async def explain(self, survey: RouteFetcher, answer: Response) -> tuple[Health, str] | None:
        """What its health route's answer means, where the status alone would mislead."""
        return None

    async def is_silent(self, survey: RouteFetcher) -> bool:
        """Whether a route that its inference loop serves has timed out, as it may when the engine is only busy."""
        return False
