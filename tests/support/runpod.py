"""RunPod's two APIs on one loopback server, answering for one simulated endpoint."""

from urllib.parse import parse_qsl, urlsplit

from gpulse.simulator.runpod import SimulatedEndpoint
from tests.support.scripted_server import ScriptedServer

KEY = "key-of-the-tests"
PRICE = 3.6  # a tenth of a cent a second
HEALTH, SETTINGS, WORKERS = "/queue/abc/health", "/manage/serverless/abc", "/manage/serverless/abc/workers"
RUN, STATUS, CANCEL = "/queue/abc/run", "/queue/abc/status/job-1", "/queue/abc/cancel/job-1"
CONTAINER_LOG = f"{WORKERS}/w1/logs?source=container&tail=200"
SYSTEM_LOG = f"{WORKERS}/w1/logs?source=system&tail=60"


class _Routes(dict):
    """What a test has put in, and otherwise what the simulated endpoint says now."""

    def __init__(self, endpoint):
        self._endpoint = endpoint

    def get(self, path, default=None):
        endpoint = self._endpoint
        if path in self:
            return self[path]
        if path in (CONTAINER_LOG, SYSTEM_LOG):
            return endpoint.events(dict(parse_qsl(urlsplit(path).query))["source"])
        answers = {HEALTH: endpoint.health, SETTINGS: endpoint.settings, WORKERS: endpoint.listed_workers}
        return answers[path]() if path in answers else default


class FakeRunPod(ScriptedServer):
    def __init__(self):
        super().__init__()
        self.endpoint = SimulatedEndpoint()
        self.routes, self.show = _Routes(self.endpoint), self.endpoint.show
        self.show(idle=2)

    def settings(self, **changes):
        urls = {"api_url": f"{self.url}/queue", "management_url": f"{self.url}/manage"}
        return {"endpoint_id": "abc", "api_key": KEY, "price_per_hour": PRICE, **urls, **changes}

    def watch(self, rig, spec=None, **changes):
        rig.endpoint(url=None, runpod=self.settings(**changes), **spec or {})

    def finish(self, completed=0, failed=0):
        self.endpoint.jobs["completed"] += completed
        self.endpoint.jobs["failed"] += failed

    def refuse_management(self):
        self.routes |= dict.fromkeys((SETTINGS, WORKERS), (403, {"title": "Forbidden"}))
