"""A simulated vLLM server on loopback. Like real vLLM, it still responds with status 200 while it is frozen."""

import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

PROMPT_TOKENS = 800
OUTPUT_TOKENS = 200  # per request of the background load
_REAL_PROMPT_TOKENS = 20
_WORDS = ["1", ",", " 2", ",", " 3", ",", " 4", ","]


@dataclass(frozen=True)
class SimulatedTraffic:
    """Background load that shows in the metrics, in addition to the HTTP requests that really arrive."""

    running: int = 0
    waiting: int = 0
    tokens_per_second: float = 0
    kv_usage: float = 0


class SimulatedVllm:
    def __init__(
        self,
        model: str = "simulated/model",
        *,
        port: int = 0,
        version: str = "0.32.0",
        utilization: float | None = None,
        ttft_seconds: float = 0.02,
        itl_seconds: float = 0.005,
    ) -> None:
        self.model, self.port, self.version, self.utilization = model, port, version, utilization
        self.ttft_seconds, self.itl_seconds = ttft_seconds, itl_seconds
        self.started_at = time.time()
        self._server: ThreadingHTTPServer | None = None
        self._condition = threading.Condition()
        self._traffic = SimulatedTraffic()
        self._is_frozen = False
        self._tokens, self._counted_at = 0.0, time.monotonic()
        self._real = Counter[str]()  # counters of the requests that really arrived

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start(self, started_at: float | None = None) -> "SimulatedVllm":
        """Open the port, as a new process with its counters at zero."""
        self.started_at = started_at or time.time()
        self._tokens, self._counted_at, self._is_frozen = 0, time.monotonic(), False
        self._real.clear()
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), type("Handler", (_Handler,), {"engine": self}))
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def stop(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def set_traffic(self, traffic: SimulatedTraffic) -> None:
        with self._condition:
            self._accumulate_tokens()
            if not self._is_frozen:  # a frozen engine's gauges keep their last values
                self._traffic = traffic
                self._condition.notify_all()

    def set_frozen(self, is_frozen: bool) -> None:
        with self._condition:
            self._accumulate_tokens()
            self._is_frozen = is_frozen
            self._condition.notify_all()

    def wait_until_scheduled(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._is_frozen and not self._traffic.waiting)

    def add_real(self, **counts: int) -> None:
        """Add to the counters of the requests that really arrived."""
        with self._condition:
            self._real.update(counts)

    def _accumulate_tokens(self) -> None:
        now = time.monotonic()
        if not self._is_frozen:
            self._tokens += self._traffic.tokens_per_second * (now - self._counted_at)
        self._counted_at = now

    def metrics(self) -> str:
        with self._condition:
            self._accumulate_tokens()
            traffic, simulated_tokens, real = self._traffic, int(self._tokens), self._real.copy()
        tokens, simulated_requests = simulated_tokens + real["tokens"], simulated_tokens // OUTPUT_TOKENS
        begun, requests = simulated_requests + real["begun"], simulated_requests + real["ended"]
        ttft_seconds = (3 * simulated_requests + real["begun"]) * self.ttft_seconds
        later_tokens = simulated_requests * OUTPUT_TOKENS + real["ended_tokens"]
        labels = f'engine="0",model_name={json.dumps(self.model)}'
        values = {
            "num_requests_running": traffic.running,
            "num_requests_waiting": traffic.waiting,
            "kv_cache_usage_perc": traffic.kv_usage,
            "generation_tokens_total": tokens,
            "prompt_tokens_total": simulated_tokens * PROMPT_TOKENS // OUTPUT_TOKENS + real["prompt_tokens"],
            "request_success_total": requests,
            "num_preemptions_total": 0,
            "time_to_first_token_seconds_sum": ttft_seconds,
            "time_to_first_token_seconds_count": begun,
            "e2e_request_latency_seconds_sum": ttft_seconds + later_tokens * self.itl_seconds,
            "e2e_request_latency_seconds_count": requests,
            "inter_token_latency_seconds_sum": (tokens - real["begun"]) * self.itl_seconds,
            "inter_token_latency_seconds_count": tokens - real["begun"],
        }
        lines = [f"vllm:{name}{{{labels}}} {value}" for name, value in values.items()]
        lines.append(f'vllm:cache_config_info{{engine="0",gpu_memory_utilization="{self.utilization}"}} 1.0')
        return "\n".join([*lines, f"process_start_time_seconds {self.started_at}", ""])


def _lengths(request: dict[str, Any]) -> tuple[int, int]:
    """Return the prompt and output lengths.

    A benchmark gets the lengths that it asks for, with one word as one token.
    """
    if not request.get("ignore_eos"):
        return _REAL_PROMPT_TOKENS, len(_WORDS)
    words = sum(len(str(message["content"]).split()) for message in request["messages"])
    return words, request.get("max_completion_tokens") or request.get("max_tokens") or len(_WORDS)


class _Handler(BaseHTTPRequestHandler):
    engine: SimulatedVllm

    def do_GET(self) -> None:
        pages: dict[str, Callable[[], str]] = {
            "/health": lambda: "",
            "/metrics": self.engine.metrics,
            "/version": lambda: json.dumps({"version": self.engine.version}),
            "/v1/models": lambda: json.dumps({"data": [{"id": self.engine.model, "owned_by": "vllm"}]}),
        }
        if self.path in pages:
            self._respond(200, pages[self.path]())
        else:
            self._respond(404, json.dumps({"detail": "Not Found"}))

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions" or request["model"] != self.engine.model:
            self._respond(404, json.dumps({"error": {"message": f"The model `{request['model']}` does not exist."}}))
            return
        prompt_tokens, tokens = _lengths(request)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(OSError):  # the client may have given up
            self.engine.wait_until_scheduled()
            time.sleep(self.engine.ttft_seconds * random.uniform(0.85, 1.3))
            self._event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
            for index in range(tokens):
                self._event({"choices": [{"delta": {"content": _WORDS[index % len(_WORDS)]}}]})
                self.engine.add_real(tokens=1, **({} if index else {"begun": 1, "prompt_tokens": prompt_tokens}))
                time.sleep(self.engine.itl_seconds * random.uniform(0.85, 1.2))
            self.engine.add_real(ended=1, ended_tokens=tokens)
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
            self._event({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage})
            self.wfile.write(b"data: [DONE]\n\n")

    def _respond(self, status: int, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def _event(self, event: dict[str, Any]) -> None:
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass
