"""The heaviest inputs, given to real processes that the kernel ends if they take too much memory or CPU time."""

import gzip
import select
import socket
import subprocess
import sys

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.installation import Installation
from tests.support.services import require_program

MIB = 2**20
# The address space that threads reserve is not memory that they use.
FEW_RESERVATIONS = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


def capped(mebibytes, cpu_seconds):
    prlimit = require_program("prlimit", package="util-linux")
    return [prlimit, f"--as={mebibytes * MIB}", f"--cpu={cpu_seconds}", sys.executable, "-P"]


def refused_bodies():
    yield "fleet.yaml", ALIAS_BOMB, 400, "over 500,000 names and values"
    yield "fleet.yaml", f"a: &a {'x' * MIB}\nb: [{'*a,' * 100_000}]", 400, "over 32,000,000 characters"
    yield "fleet.yaml", "[" * 4 * MIB, 400, "nested more than 20 deep"
    yield "fleet.yaml", "endpoints: " + "${" * MIB, 400, "endpoints must be a list"
    yield "fleet.yaml", "endpoints: [{name: a, url: 'gpu-1:1'}]\n" + "#" * 16 * MIB, 413, "over 16 MiB"
    yield "benchmarks/upload", b"[" + b"{}," * 21 * MIB, 400, "over 4,000,000 names and values"
    yield "benchmarks/upload", b"[" * MIB, 400, "more than 64 deep"
    yield "endpoints", '{"name": ' + "[" * 500 + "]" * 500 + "}", 413, "more than 64 deep"
    yield "endpoints", " " * 3 * MIB, 413, "over 2 MiB"
    yield "enrol", " " * 5000, 413, "over 4 KiB"
    yield "reports", "[" * 2 * MIB, 400, "malformed"
    yield "fit", {"gpus": "H100", "model": "{}", "launch": ALIAS_BOMB}, 400, "over 200,000 names and values"
    yield "fit", {"gpus": "H100", "model": '{"a":' * 100_000}, 400, "nested too deeply"
    yield "imported-history/a", "[" * MIB, 400, "more than 64 deep"
    yield "imported-history/a", "time" + "," * 100_000 + "\n1" * 900_000, 400, "over 200,000 points"
    yield "imported-history/a", "1" * 3 * MIB, 413, "over 2 MiB; send it in parts"


def raw_exchange(gpulse, head, endless=b""):
    """Sends until the server answers."""
    with socket.create_connection(("127.0.0.1", gpulse.port), 30) as client:
        client.sendall(head.replace("\n", "\r\n").encode())
        sent = 0
        while endless and sent < 256 * MIB and not select.select([client], [], [], 0)[0]:
            client.sendall(endless)
            sent += len(endless)
        return client.recv(MIB).decode()


def close_code(gpulse, token, act):
    address = f"ws://127.0.0.1:{gpulse.port}/ws/live"
    with connect(address, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None) as live:
        with pytest.raises(ConnectionClosed) as closed:
            act(live)
            while True:
                live.recv(30)
        return closed.value.rcvd and closed.value.rcvd.code


def test_the_server_refuses_each_and_goes_on_with_nothing_changed(tmp_path, cleanup):
    gpulse = cleanup(Installation(tmp_path, [*capped(1024, 40), "-m", "gpulse"]))
    gpulse.env |= FEW_RESERVATIONS
    server = gpulse.serve("up", "--no-agent")
    for route, body, status, said in refused_bodies():
        answer = gpulse.request("POST", f"/api/v1/{route}", **{"json" if isinstance(body, dict) else "content": body})
        assert answer.status_code == status and said in answer.json()["detail"], (route, said, answer.text[:300])

    declared = f"POST /diagnose HTTP/1.1\nHost: a\nContent-Length: {2**40}\n\n"
    assert raw_exchange(gpulse, declared).startswith("HTTP/1.1 413")
    chunked = "POST /api/v1/diagnose HTTP/1.1\nHost: a\nTransfer-Encoding: chunked\n\n"
    assert raw_exchange(gpulse, chunked, b"100000\r\n" + b"x" * MIB + b"\r\n").startswith("HTTP/1.1 413")
    assert raw_exchange(gpulse, "GET / HTTP/1.1\nHost: " + "a" * 2**16).startswith("HTTP/1.1 400")

    token = gpulse._token
    assert close_code(gpulse, token, lambda live: live.send("x" * 4097)) == 1009
    assert close_code(gpulse, token, lambda live: [live.send("x") for _ in range(5000)]) == 1008
    assert close_code(gpulse, token, lambda live: [live.ping() for _ in range(5000)]) is None

    assert server.poll() is None and "Traceback" not in gpulse.output
    assert gpulse.items("endpoints") == gpulse.items("benchmarks") == []


READ_FILES = """
from datetime import UTC, datetime
from pathlib import Path
from gpulse.bench.datasets import read_dataset
from gpulse.clients.platforms.kubernetes.kubeconfig import from_kubeconfig
from gpulse.core.backup.archive import verify
from gpulse.diagnosis.logs.decoding import decode
from gpulse.clients.credential_files import read_ca

endless, now = Path("/dev/zero"), datetime.now(UTC)
for read in (
    lambda: from_kubeconfig(endless, None, now),
    lambda: from_kubeconfig(Path("bomb.yaml"), None, now),
    lambda: read_ca("ca_file", "/dev/zero", Path()),
    lambda: read_dataset(endless, "custom", 1, 1, None),
    lambda: sum(map(len, decode([Path("log.gz").read_bytes()]))),
    lambda: verify(Path("backup.gz")),
):
    try:
        print("read", read())
    except Exception as error:
        print(error)
"""


def test_a_file_that_is_endless_or_unpacks_to_gigabytes_is_refused(tmp_path):
    gigabytes = gzip.compress(b"x" * 4 * MIB) * 1000
    header = b'{"format":"gpulse-backup","version":1,"release":"0","taken_at":"2025-01-01T00:00:00Z","migrations":[]}\n'
    (tmp_path / "bomb.yaml").write_text(ALIAS_BOMB)
    (tmp_path / "log.gz").write_bytes(gigabytes)
    (tmp_path / "backup.gz").write_bytes(gzip.compress(header) + gigabytes)
    command = [*capped(512, 15), "-c", READ_FILES]
    done = subprocess.run(command, cwd=tmp_path, env=FEW_RESERVATIONS, capture_output=True, text=True)
    limits = ["4 MiB", "200,000 names and values", "4 MiB", "16 MiB", "128 MiB", "64 MiB"]
    assert done.returncode == 0, done.stderr
    for said, limit in zip(done.stdout.splitlines(), limits, strict=True):
        assert f"over {limit}" in said
