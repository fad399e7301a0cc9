"""Steps of the rig's clock, and nodes whose own clock may stay behind."""

from datetime import timedelta

from tests.support.rig import FakeNode, gpu


class NodeWithOwnClock(FakeNode):
    """Dates all that it sends by the rig's clock plus `ahead`."""

    ahead = timedelta()

    def __init__(self, rig, name):
        super().__init__(rig, name)
        self.gpus = [gpu(f"GPU-{name}-0")]
        rig.nodes.append(self)

    @property
    def time(self):
        return (self.rig.now + self.ahead).timestamp()

    def report(self, **fields):
        return super().report(**{"taken_at": self.time} | fields)

    def seal(self, report, sent_at=None):
        return super().seal(report, sent_at or self.time)

    def launch(self, age=3600, **fields):
        return super().launch(started_at=self.time - age, **fields)

    def end(self, engine, **evidence):
        super().end(engine, **evidence)
        self.events[-1] = self.events[-1].model_copy(update={"at": self.time})


def step_clock(rig, offset, who="both"):
    """`who` steps: the "server", the "agents" or "both". After a "restart" of the server, its clock alone is off."""
    if who != "agents":
        rig.now += offset
        rig.lose_probes_in_flight()  # as the prober does when it sees the clock jump
    if who == "restart":
        rig.now += timedelta(seconds=20)
    for node in rig.nodes:
        node.ahead += {"agents": offset, "both": timedelta()}.get(who, -offset)
