"""A simulated vLLM with users, whose counters move with the rig's clock."""

from collections import Counter

from gpulse.clients.metrics import Metrics, SchedulerMetrics
from tests.support.rig import FakeServer

_TOKENS_A_REQUEST = 100


class BusyServer(FakeServer):
    def __init__(self, rig, url):
        super().__init__()
        self.rig, self.counted_at, self.counts = rig, rig.now, Counter()
        self.requests_per_second, self.ttft_seconds, self.itl_seconds = 2, 0.2, 0.02
        self.preemptions_per_second = self.failing_share = 0
        self.running, self.kv_usage = 4, 0.3
        rig.servers[url] = self

    def restart(self):
        self.counts, self.tokens, self.counted_at = Counter(), 0, self.rig.now

    def check(self):
        seconds, self.counted_at = (self.rig.now - self.counted_at).total_seconds(), self.rig.now
        requests = self.requests_per_second * seconds
        served = requests * (1 - self.failing_share)
        self.counts.update(
            completed=served,
            failed=requests - served,
            preemptions=self.preemptions_per_second * seconds,
            generation_tokens=served * _TOKENS_A_REQUEST,
            ttft_count=served,
            ttft_seconds_sum=served * self.ttft_seconds,
            itl_count=served * _TOKENS_A_REQUEST,
            itl_seconds_sum=served * _TOKENS_A_REQUEST * self.itl_seconds,
        )
        check = super().check()
        if check.metrics:
            load = SchedulerMetrics(running=self.running, waiting=self.waiting, kv_usage=self.kv_usage, **self.counts)
            check.metrics = Metrics(loads={"0": load}, **self.metrics_fields)
        return check
