"""`gpulse bench` beside `vllm bench serve`, against a scripted server that knows when it really sent each token.

Run from the repository root: .venv/bin/python -m tools.perf.bench [--vllm PROGRAM --tokenizer FOLDER] [--real]
With --real both run against real vLLM on the CPU, as installed by `./run test --real` (or in GPULSE_TEST_LAB).
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import httpx
import numpy as np
import psutil

from tests.real import vllm_lab
from tests.support.services import running

GPULSE = [str(Path(sys.executable).with_name("gpulse")), "bench"]
TTFT_SECONDS, GAP_SECONDS, OUTPUT_TOKENS = 0.2, 0.02, 128
REAL_LOAD = "--random-input-len 64 --random-output-len 24 --num-prompts 16 --max-concurrency 4 --temperature 0"
REAL_KEYS = (
    "total_input_tokens total_output_tokens request_throughput output_throughput mean_ttft_ms median_ttft_ms"
    " mean_tpot_ms mean_itl_ms median_itl_ms mean_e2el_ms server_mean_e2el_ms e2el_over_servers"
    " server_mean_ttft_ms ttft_over_servers"
)


@dataclass
class Run:
    launched_at: float
    result: dict
    peak_mb: float
    cpu_samples: list[tuple[float, float]]

    def cpu_seconds(self, start: float, end: float) -> float:
        before, after = np.interp([start, end], *zip(*self.cpu_samples, strict=True))
        return after - before


def launch(tool: list[str], flags: str) -> Run:
    variables = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    if tool != GPULSE:
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        saving = "--save-result --save-detailed --result-filename result.json --percentile-metrics ttft,tpot,itl,e2el"
        command = [*tool, *flags.split(), *saving.split(), "--result-dir", folder, "--disable-tqdm"]
        launched_at, samples, peak_kib = time.perf_counter(), [], 0
        child = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
        process = psutil.Process(child.pid)
        while child.poll() is None:
            samples.append((time.perf_counter(), sum(process.cpu_times()[:2])))
            status = Path(f"/proc/{child.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak_kib = int(status[0]) if status else peak_kib
            time.sleep(0.05)
        if child.returncode:
            output.seek(0)
            sys.exit(output.read().decode())
        return Run(launched_at, json.loads(Path(folder, "result.json").read_text()), peak_kib * 1024 / 1e6, samples)


def against_script(tool: list[str], url: str, options: argparse.Namespace) -> dict[str, float]:
    load = f"--max-concurrency {options.streams} --num-prompts {options.streams * options.waves}"
    lengths = f"--random-input-len 256 --random-output-len {OUTPUT_TOKENS}"
    run = launch(tool, f"--base-url {url} --model served --request-id-prefix n {load} {lengths}")
    log = httpx.get(f"{url}/log", trust_env=False).json()
    served = {int(name[1:]): (received_at, times) for name, received_at, times in log if name}
    ttft_errors, gap_errors = [], []
    for number, (ttft, gaps) in enumerate(zip(run.result["ttfts"], run.result["itls"], strict=True)):
        received_at, times = served[number]
        ttft_errors.append(abs(ttft - (times[0] - received_at)))
        gap_errors += [
            abs(gap - (later - earlier)) for gap, (earlier, later) in zip(gaps, pairwise(times), strict=True)
        ]
    start, end = min(at for at, _ in served.values()), max(times[-1] for _, times in served.values())
    return {
        "first request, s": min(received_at for _, received_at, _ in log) - run.launched_at,
        "first measured request, s": start - run.launched_at,
        "peak RSS, MB": run.peak_mb,
        "CPU while streaming, us a token": 1e6 * run.cpu_seconds(start, end) / run.result["total_output_tokens"],
        "median TTFT error, ms": 1000 * median(ttft_errors),
        "median inter-token error, ms": 1000 * median(gap_errors),
        "P99 TTFT error, ms": 1000 * np.percentile(ttft_errors, 99),
        "P99 inter-token error, ms": 1000 * np.percentile(gap_errors, 99),
    }


def scripted(vllm: list[str] | None, options: argparse.Namespace) -> None:
    server = [sys.executable, "-m", "tests.support.timed_server", str(TTFT_SECONDS), str(GAP_SECONDS)]
    with running(server, stdout=subprocess.PIPE) as process:
        url = f"http://127.0.0.1:{int(process.stdout.readline())}"
        runs = [[against_script(tool, url, options) for tool in (GPULSE, vllm) if tool] for _ in range(options.repeats)]
    columns = [
        {name: median(run[name] for run in of_tool) for name in of_tool[0]} for of_tool in zip(*runs, strict=True)
    ]
    cpu_goal = columns[1]["CPU while streaming, us a token"] if vllm else None
    print(f"{options.streams} streams; medians of {options.repeats} runs\n{'':34}{'gpulse':>9}{'vLLM' * bool(vllm):>9}")
    for name, goal in zip(columns[0], (1.5, 1.5, 120, cpu_goal, 3, 3, None, None), strict=True):
        verdict = "" if goal is None else f"  {'meets' if columns[0][name] <= goal else 'MISSES'} {goal:.3g}"
        print(f"{name:34}{''.join(f'{column[name]:9.2f}' for column in columns)}{verdict}")


def server_totals(url: str) -> dict[str, float]:
    page = httpx.get(f"{url}/metrics", trust_env=False).text
    names = {
        "ttft": "time_to_first_token_seconds_sum",
        "e2el": "e2e_request_latency_seconds_sum",
        "ended": "e2e_request_latency_seconds_count",
    }
    return {key: float(re.search(rf"^vllm:{name}\S* (\S+)", page, re.M)[1]) for key, name in names.items()}


def against_vllm(tool: list[str], url: str, flags: str) -> dict:
    """Compare both clients, beside the server's own means, which show whether a difference is the server's."""
    before = server_totals(url)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(launch, tool, flags)
        calibrated = before["ended"] + (2 if tool == GPULSE else 0)
        while before["ended"] < calibrated and not run.done():
            time.sleep(0.05)
            before = server_totals(url)
    result, after = run.result().result, server_totals(url)
    for key in ("ttft", "e2el"):
        result[f"server_mean_{key}_ms"] = 1000 * (after[key] - before[key]) / result["completed"]
        result[f"{key}_over_servers"] = result[f"mean_{key}_ms"] / result[f"server_mean_{key}_ms"]
    return result


def real(vllm: list[str], options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, vllm_lab.RealVllm(Path(folder, "vllm.log")) as server:
        server.launch()
        server.wait_until_open()
        for backend, route in (("openai", "completions"), ("openai-chat", "chat/completions")):
            flags = f"--base-url {server.url} --model {vllm_lab.SERVED_AS} --backend {backend} --endpoint /v1/{route}"
            launch(GPULSE, f"{flags} {REAL_LOAD} --num-prompts 4")  # the server's first requests are slow
            # With one seed vLLM would repeat its prompts, and measure the prefix cache.
            runs = [
                [
                    against_vllm(tool, server.url, f"{flags} {REAL_LOAD} --seed {len(route) * 100 + seed}")
                    for tool in (GPULSE, vllm)
                ]
                for seed in range(options.repeats)
            ]
            print(f"{backend}: means of {options.repeats} runs, with the range between runs")
            print(f"{'':22}{'gpulse':>18}{'vLLM':>18}{'difference':>12}")
            for key in REAL_KEYS.split():
                ours, theirs = ([result[key] for result in of_tool] for of_tool in zip(*runs, strict=True))
                cells = (
                    f"{fmean(values):11.2f} ({(max(values) - min(values)) / fmean(values):4.0%})"
                    for values in (ours, theirs)
                )
                print(f"{key:22}{''.join(cells)}{fmean(ours) / fmean(theirs) - 1:+12.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PROGRAM", help="the `vllm` to measure beside gpulse")
    parser.add_argument("--tokenizer", metavar="FOLDER", help="which vLLM's client needs")
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--waves", type=int, default=4, help="requests a stream")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if bool(options.vllm) != bool(options.tokenizer) or (options.real and not options.vllm):
        parser.error("--vllm and --tokenizer go together, and --real needs them")
    vllm = [options.vllm, "bench", "serve", "--tokenizer", options.tokenizer] if options.vllm else None
    before = os.getloadavg()[0]
    (real if options.real else scripted)(vllm, options)
    print(f"load average: {before:.2f} before, {os.getloadavg()[0]:.2f} after, on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
