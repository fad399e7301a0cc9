"""One engine of a rig's fleet, as both its agent and gpulse's probes see it, with what can happen to it."""

from gpulse.clients.health_check import Health
from tests.support.kubernetes import CUDA_OOM, NO_FREE_MEMORY, OPENING
from tests.support.rig import gpu, process

OOM_LOG = CUDA_OOM.splitlines()
NO_MEMORY_LOG = NO_FREE_MEMORY.splitlines()
BAD_FLAG_LOG = [
    OPENING,
    "ValueError: User-specified max_model_len (999999) is greater than the derived max_model_len"
    " (max_position_embeddings=32768 or model_max_length=None in model's config.json).",
]
CLEAN_LOG = ["INFO:     Shutting down", "INFO:     Application shutdown complete."]


class EngineProcess:
    """Its `phase` is serving, frozen, loading or dead. Without a node, no agent sees it."""

    def __init__(self, server, node=None, port=8000):
        self.server, self.node, self.port, self.engine = server, node, port, None
        self.launches = 0
        if node:
            self._slot = len(node.gpus)
            node.gpus.append(None)
        self._launch(age=3600, listening=True)
        self.server.tokens = 1000
        self.serve()

    def _launch(self, **details):
        self.launches += 1
        if self.node:
            self.engine = self.node.launch(port=self.port, **details)
            self._hold([process(70, self.engine, pid=self.engine.pid)])

    def _hold(self, processes):
        self.node.gpus[self._slot] = gpu(f"{self.node.name}-GPU-{self._slot}", processes)

    def exit(self, log=(), *, is_reported=True):
        if self.engine:
            if is_reported:
                self.node.end(self.engine, was_ready=self.phase != "loading", log_lines=list(log))
            else:
                self.node.engines.remove(self.engine)
            self.engine = None
            self._hold([])
        self.phase, self.server.tokens, self.server.tokens_per_second = "dead", 0, 0
        self.server.close_port()

    def start(self, **details):
        self.phase = "loading"
        self._launch(age=0, listening=False, **details)

    def serve(self):
        if self.engine and not self.engine.listening:
            self.node.engines.remove(self.engine)
            self.engine = self.engine.model_copy(update={"listening": True})
            self.node.engines.append(self.engine)
        self.phase, self.server.health, self.server.running = "serving", Health.OK, 2
        self.server.thaw()

    def freeze(self):
        self.phase = "frozen"
        self.server.freeze()

    def restart(self, rig, log=(), loading=30, **details):
        self.exit(log)
        self.start(**details)
        rig.run(loading, step=5)
        self.serve()


def deploy(rig, name="chat", node=None, port=8000, **settings):
    host = node.name if node else f"{name}.test"
    return EngineProcess(rig.endpoint(name, f"{host}:{port}", **settings), node, port)
