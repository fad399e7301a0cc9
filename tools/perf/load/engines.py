"""Simulated vLLM servers on loopback.

Each serves a recorded metrics page, with changing values for what gpulse reads.
"""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import psutil

from tools.perf.load.nodes import MODEL, STARTUP, Server
from tools.perf.load.serving import Request, answer, listen
from tools.perf.load.subprocess_runner import Loop

CHECK_PATH, GENERATION_PATH = "/metrics", "/v1/chat/completions"
TTFT_SECONDS, ITL_SECONDS = 0.04, 0.01
_RECORDINGS = Path(__file__).parents[3] / "tests/fixtures/vllm"
_PROMPT_TOKENS, _OUTPUT_TOKENS = 800, 200
_BLANKS = {
    r"process_start_time_seconds": "started_at",
    r"vllm:num_requests_running\{.*": "running",
    r"vllm:num_requests_waiting(_by_reason)?\{.*": "waiting",
    r"vllm:kv_cache_usage_perc\{.*": "kv_usage",
    r"vllm:prompt_tokens_total\{.*": "prompt_tokens",
    r"vllm:(generation_tokens_total|inter_token_latency_seconds_count)\{.*": "tokens",
    r'vllm:request_success_total\{.*"stop".*': "requests",
    r"vllm:(time_to_first_token|e2e_request_latency)_seconds_count\{.*": "requests",
    r'http_requests_total\{.*"POST",status="2xx".*': "requests",
    r"vllm:time_to_first_token_seconds_sum\{.*": "ttft_seconds",
    r"vllm:inter_token_latency_seconds_sum\{.*": "itl_seconds",
    r"vllm:e2e_request_latency_seconds_sum\{.*": "request_seconds",
}


def _recording(name: str) -> str:
    return (_RECORDINGS / name).read_text().replace("smollm2", MODEL)


def _metrics_template() -> bytes:
    page = _recording("metrics-loaded.txt").replace("%", "%%")
    for series, name in _BLANKS.items():
        page = re.sub(rf"^({series}) \S+$", rf"\1 %({name})r", page, flags=re.MULTILINE)
    tokens = int(re.findall(r"([\d,]+) tokens", "\n".join(STARTUP.lines))[0].replace(",", ""))
    cache = {"kv_cache_memory_bytes": None, "kv_cache_size_tokens": tokens, "block_size": 16}
    for label, value in (cache | {"num_gpu_blocks": tokens // 16}).items():
        page = re.sub(rf'\b{label}="\w+"', f'{label}="{value}"', page)
    return page.encode()


def _chunk(*events: str) -> bytes:
    data = "".join(f"{event}\n\n" for event in events).encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


_METRICS = _metrics_template()
_PAGES = {
    "/health": answer(b""),
    "/version": answer(b'{"version":"0.32.0"}'),
    "/v1/models": answer(json.dumps(json.loads(_recording("v1-models.json"))).encode()),
}
_NOT_FOUND = answer(b'{"detail":"Not Found"}', status=b"404 Not Found")
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_EVENTS = _recording("chat-stream.sse").strip().split("\n\n")
_CHUNKS = [_chunk(*_EVENTS[:2]), *map(_chunk, _EVENTS[2:-3]), _chunk(*_EVENTS[-3:]) + b"0\r\n\r\n"]


class _Engine:
    def __init__(self, number: int) -> None:
        self.started_at = round(time.time() - 3 * 86400 - 7 * number, 2)
        self.is_hung = False
        self.arrivals: dict[str, list[float]] = {CHECK_PATH: [], GENERATION_PATH: []}
        self.ttfts_ms: list[tuple[float, float]] = []  # when each probe arrived, and how long its first token took
        self.suspects: list[tuple[int, psutil.Process]] = []  # each with the process that its probes count for
        self.callers = Counter[int]()
        self._load, self._requests, self._counted_at = random.uniform(0.3, 0.9), 1e5, time.time()

    def handle(self, request: Request) -> None:
        path = request.path
        if self.is_hung:
            return
        if path in self.arrivals:
            self.arrivals[path].append(time.time())
            peer = request.connection.getpeername()
            for pid, process in self.suspects:
                self.callers[pid] += any(opened.laddr == peer for opened in process.net_connections("tcp4"))
        if path == GENERATION_PATH:
            request.respond(_STREAM_HEAD)
            asyncio.get_running_loop().call_later(TTFT_SECONDS, self._start_stream, request)
        elif path == CHECK_PATH:
            request.respond(answer(self._metrics(), b"text/plain; version=0.0.4; charset=utf-8"))
        else:
            request.respond(_PAGES.get(path, _NOT_FOUND))

    def _start_stream(self, request: Request) -> None:
        self.ttfts_ms.append((request.arrived_at, 1000 * (time.time() - request.arrived_at)))
        self._stream(request, 0)

    def _stream(self, request: Request, position: int) -> None:
        if position < len(_CHUNKS):
            request.respond(_CHUNKS[position])
            asyncio.get_running_loop().call_later(ITL_SECONDS, self._stream, request, position + 1)

    def _metrics(self) -> bytes:
        now, self._load = time.time(), min(1.0, max(0.2, self._load + random.uniform(-0.05, 0.05)))
        self._requests, self._counted_at = self._requests + 12 * self._load * (now - self._counted_at), now
        requests, tokens = float(int(self._requests)), float(int(self._requests * _OUTPUT_TOKENS))
        return _METRICS % {
            b"started_at": self.started_at,
            b"running": float(round(24 * self._load)),
            b"waiting": 0.0,
            b"kv_usage": 0.6 * self._load,
            b"prompt_tokens": requests * _PROMPT_TOKENS,
            b"tokens": tokens,
            b"requests": requests,
            b"ttft_seconds": requests * 3 * TTFT_SECONDS,
            b"itl_seconds": tokens * ITL_SECONDS,
            b"request_seconds": requests * (3 * TTFT_SECONDS + _OUTPUT_TOKENS * ITL_SECONDS),
        }


class Engines:
    """A set of simulated vLLM servers, to be run in their own process."""

    def __init__(self, count: int) -> None:
        self._engines, loop = [_Engine(number) for number in range(count)], Loop()
        self._servers = [Server(loop.run(listen(engine.handle)), engine.started_at) for engine in self._engines]

    def pid(self) -> int:
        return os.getpid()

    def servers(self) -> list[Server]:
        return self._servers

    def hang(self, numbers: Collection[int]) -> None:
        """Make these engines accept connections and never respond. All others respond."""
        for number, engine in enumerate(self._engines):
            engine.is_hung = number in numbers

    def arrivals(self, path: str) -> list[list[float]]:
        """Return, for each engine, the times at which CHECK_PATH or GENERATION_PATH was requested."""
        return [list(engine.arrivals[path]) for engine in self._engines]

    def ttfts_ms(self) -> list[list[tuple[float, float]]]:
        """Return, for each engine, when each probe arrived and its true TTFT, which is longer on a busy machine."""
        return [list(engine.ttfts_ms) for engine in self._engines]

    def count_callers(self, pids: Collection[int]) -> None:
        """Start counting which of these processes' children makes each probe. Each look-up takes milliseconds."""
        suspects = [(pid, child) for pid in pids for child in psutil.Process(pid).children(recursive=True)]
        for engine in self._engines:
            engine.suspects = suspects

    def callers(self) -> Counter[int]:
        return sum((engine.callers for engine in self._engines), Counter[int]())
