"""Sends every operation of the API what schemathesis makes of its schema, in this process and with no network."""

import json
import random
import traceback
from datetime import timedelta
from urllib.parse import quote, urlencode

import hypothesis
import schemathesis
from django.db import transaction
from hypothesis import strategies as st
from schemathesis import GenerationMode

from fleet.models import Engine
from gpulse.alerts.evaluation.evaluate import evaluate
from gpulse.alerts.models import Incident, Silence
from gpulse.capacity.models import Run
from gpulse.core.models import Token
from tests.capacity.benchmarks import samples
from tests.support.no_network import refuse_network
from tests.support.small_fleet import populate

_CONFIG = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_CONFIG |= {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 4096}
_ENDPOINT = {"name": "new", "url": "http://new.invalid:8000"}
# A made-up body rarely passes the checks that a schema cannot express, so made-up fields are also put into these.
_GOOD_BODIES = {
    "endpoints": _ENDPOINT,
    "connection-tests": _ENDPOINT,
    "nodes": {"name": "new", "dcgm": "new.invalid"},
    "test-exporter": {"dcgm": "new.invalid"},
    "receivers": {"name": "new", "webhook": "http://new.invalid"},
    "silences": {"duration": "1h", "endpoint": "chat"},
    "maintenance-windows": {"name": "new", "start": "02:00", "duration": "1h"},
    "benchmarks": {"endpoint": "chat"},
    "fit": {"model": _CONFIG, "gpus": ["H100"]},
    "placement": {"model": _CONFIG},
    "fleet.yaml": {"endpoints": [_ENDPOINT], "defaults": {"interval": "5s"}},
    "users": {"name": "new", "role": "viewer"},
    "tokens": {"name": "new", "role": "viewer"},
}
_NAMES = {"nodes": ["gpu-1", "scraped"], "rules": ["endpoint-down", "latency"], "maintenance-windows": ["weekly"]}
_NAMES |= {"receivers": ["ops"], "test-receiver": ["ops"], "users": ["ada"], "node-keys": ["gpu-1"]}
_ENDPOINTS = ["chat", "broken", "burst"]
_AWKWARD = ["a\0b", "\ud800", "", "x" * 3000, "9" * 30, "nan", "1e999", "3650d", "0s", "0001-01-01T00:00:00+14:00"]
_AWKWARD += ["9999-12-31T23:59:59-14:00", 2**31, 2**63, 10**400, -1, 0, 1e308, 1e-308, float("nan"), float("inf")]
_READ_AFTER_A_CHANGE = ("/api/v1/endpoints", "/api/v1/fleet.yaml", "/api/v1/silences", "/api/v1/cost", "/metrics")


class Fuzzer:
    def __init__(self, rig, client, monkeypatch):
        refuse_network(monkeypatch)
        populate(rig, monkeypatch)
        self.rig, self.client = rig, client
        samples.send(client, samples.file_of(samples.sweep(rig.now - timedelta(hours=1))), endpoint="chat")
        client.post("/api/v1/users", {"name": "ada", "role": "viewer"}, "application/json")
        models = {"incidents": Incident, "silences": Silence, "discoveries": Engine, "benchmarks": Run, "tokens": Token}
        self._ids = {kind: list(model.objects.values_list("pk", flat=True)) for kind, model in models.items()}
        self._schema = schemathesis.openapi.from_dict(client.get("/api/v1/openapi.json").json())
        self.errors, self.statuses = {}, []

    def run(self, examples, *, seed, reads_back=False):
        for result in self._schema.get_all_operations():
            self._fuzz(result.ok(), examples, seed, reads_back)

    def _fuzz(self, operation, examples, seed, reads_back):
        has_input = operation.body or operation.query or operation.path_parameters
        modes = [GenerationMode.POSITIVE, *([GenerationMode.NEGATIVE] if has_input else [])]
        chance = random.Random(f"{seed} {operation.label}")

        @hypothesis.seed(seed)
        @hypothesis.settings(max_examples=examples, phases=[hypothesis.Phase.generate])
        @hypothesis.given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def send(case):
            # As it was made, and then aimed at the fleet. A request costs far less than making a case.
            for is_aimed in (False, True, True) if has_input else (False,):
                parts = (dict(case.path_parameters or {}), dict(case.query or {}), case.body)
                with transaction.atomic():
                    self._send(case, *(self._aimed(case.path, *parts, chance) if is_aimed else parts), reads_back)
                    transaction.set_rollback(True)

        send()

    def _send(self, case, names, query, body, reads_back):
        path = case.path.format(**{name: quote(str(value), errors="surrogatepass") for name, value in names.items()})
        address = f"{path}?{urlencode(query, doseq=True, errors='surrogatepass')}"
        if not case.media_type:
            body = b""
        elif case.media_type == "application/json" or not isinstance(body, bytes | str):
            body = json.dumps(body, default=str)
        data = body.encode(errors="surrogatepass") if isinstance(body, str) else body
        try:
            status = self.client.generic(case.method, address, data, case.media_type or "text/plain").status_code
            self.statuses.append((case.operation.label, status))
            if reads_back and case.method != "GET" and status < 300:
                evaluate(self.rig.now)
                for route in _READ_AFTER_A_CHANGE:
                    self.client.get(route)
        except Exception as error:  # the client raises what the server answered 500 for
            ours = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
            ]
            kind = f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}, in {case.operation.label}"
            self.errors.setdefault(kind, f"{error!a:.300} from {address:.300} {data!a:.600}")

    def _aimed(self, path, names, query, body, chance):
        """Mostly at what exists, since a made-up name gets no further than a 404."""
        kind = path.removeprefix("/api/v1/").removeprefix("history/").partition("/")[0].removesuffix(".csv")
        known = {"id": self._ids.get(kind, [1]), "name": _NAMES.get(kind, _ENDPOINTS)}
        known |= {"endpoint": _ENDPOINTS, "node": _NAMES["nodes"], "incident": self._ids["incidents"]}
        known |= dict.fromkeys(("before", "after"), self._ids["benchmarks"])
        kept = {*chance.sample(sorted(query), min(len(query), 1)), "before", "after", "endpoint"}
        query = {name: value for name, value in query.items() if name in kept}
        for given in (names, query):
            for name in given:
                if name in known and chance.random() < 0.8:
                    given[name] = chance.choice(known[name])
                elif chance.random() < 0.5:
                    given[name] = chance.choice(_AWKWARD)
        if kind in _GOOD_BODIES and not path.endswith("upload"):
            made_up = list(body.items()) if isinstance(body, dict) else []
            body = _GOOD_BODIES[kind] | dict(chance.sample(made_up, min(len(made_up), chance.randint(0, 2))))
        return names, query, _spoiled(body, chance) if chance.random() < 0.5 else body


def _spoiled(value, chance):
    """With one value, at any depth, replaced by an awkward one."""
    if isinstance(value, dict) and value:
        name = chance.choice(list(value))
        return value | {name: _spoiled(value[name], chance)}
    if isinstance(value, list) and value:
        return [_spoiled(value[0], chance), *value[1:]]
    return chance.choice(_AWKWARD)
