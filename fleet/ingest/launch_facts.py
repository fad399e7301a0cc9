"""Stores what agents learn about each launch: its model config, the size of its weights, and its start-up log lines."""

from collections.abc import Sequence

from fleet.models import Node
from gpulse.protocol.report import MAX_STARTUP_LINES, LaunchFacts


def store(node: Node, reported: Sequence[LaunchFacts]) -> None:
    by_launch = {launch_facts.engine_id: launch_facts for launch_facts in reported}
    for engine in node.engines.filter(launch_id__in=by_launch) if by_launch else ():
        launch_facts = _merged(engine.facts, by_launch[engine.launch_id])
        if launch_facts != engine.facts:
            engine.facts_json = launch_facts.model_dump_json(exclude_none=True)
            engine.save(update_fields=["facts_json"])


def _merged(old: LaunchFacts | None, new: LaunchFacts) -> LaunchFacts:
    """Merge new facts into the stored ones. A restarted agent may no longer find a rotated log or a replaced file."""
    if old is None:
        return new
    lines = new.startup_lines
    if not set(lines).issuperset(old.startup_lines):
        lines = list(dict.fromkeys([*old.startup_lines, *lines]))[:MAX_STARTUP_LINES]
    return LaunchFacts(
        engine_id=new.engine_id,
        config_json=new.config_json or old.config_json,
        weight_bytes=new.weight_bytes or old.weight_bytes,
        startup_lines=lines,
    )
