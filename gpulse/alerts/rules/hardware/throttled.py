"""Cards are held back by heat or by the power brake. The ordinary power cap, and idling, are how a card works."""

from datetime import datetime, timedelta

from pydantic import BaseModel

from fleet.models import Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict
from gpulse.alerts.rules.hardware.readings import cards_of, faulty_parts, name_cards, only
from gpulse.protocol import report as schema

# A hot card goes in and out of throttling between readings, so a short gap does not end it.
_GAP, _NOTE_EVERY = timedelta(seconds=60), timedelta(seconds=30)
_REASONS = {
    "power-brake": "power-brake",
    "hardware-thermal": "thermal",
    "software-thermal": "thermal",
    "hardware-slowdown": "hardware-slowdown",  # also set with either hardware reason above
}
_CAUSES = {
    "power-brake": ("The power brake", "Check the power supplies, their feeds and the BMC's event log."),
    "thermal": ("Heat", "Check the fans, the airflow and the inlet temperature. A lower power limit helps meanwhile."),
    "hardware-slowdown": ("A hardware slowdown", "Check the cooling, the power supplies and the BMC's event log."),
}


class _Spell(BaseModel):
    cause: str
    seen_at: datetime


class _Spells(BaseModel):
    cards: dict[str, _Spell] = {}


class GpuThrottled:
    name = "gpu-throttled"
    waits_for_pending = True
    pending = timedelta(minutes=5)

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        return {f"node:{node.pk}": self._verdict(node, facts) for node in facts.picture.nodes}

    def _verdict(self, node: Node, facts: Facts) -> Verdict:
        kept, cards = facts.memory.recall(self.name, f"node:{node.pk}", _Spells), list(cards_of(node, facts))
        kept.cards = {uuid: spell for uuid, spell in kept.cards.items() if facts.now - spell.seen_at <= _GAP}
        faults: dict[str, bool | None] = {}
        for gpu, reading in cards:
            spell, cause = kept.cards.get(gpu.uuid), _cause(reading) if reading else None
            if cause and (spell is None or facts.now - spell.seen_at >= _NOTE_EVERY):
                kept.cards[gpu.uuid] = _Spell(cause=cause, seen_at=facts.now)
            faults[gpu.uuid] = gpu.uuid in kept.cards if reading and reading.throttle_reasons is not None else None
        if isinstance(slowed := faulty_parts(self, f"node:{node.pk}", faults, facts), NoFinding):
            return slowed
        cause = min((kept.cards[uuid].cause for uuid in slowed), key=list(_CAUSES).index)
        what, fix = _CAUSES[cause]
        return Finding(
            cause,
            Severity.WARNING,
            f"{what} is throttling {name_cards(node, slowed)}",
            [f"{gpu.label}: {_state(reading)}." for gpu, reading in cards if reading and gpu.uuid in slowed],
            fix,
            "nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER",
            node=node.name,
            gpu=only(slowed),
        )


def _cause(reading: schema.Gpu) -> str | None:
    reasons = set(reading.throttle_reasons or ())
    if "idle" in reasons:  # some cards flag this one whenever they rest
        reasons.discard("software-thermal")
    return next((cause for reason, cause in _REASONS.items() if reason in reasons), None)


def _state(reading: schema.Gpu) -> str:
    parts = [reason for reason in reading.throttle_reasons or () if reason in _REASONS] or ["throttled on and off"]
    if reading.temperature_celsius is not None:
        parts.append(f"{reading.temperature_celsius:.0f} °C")
    if reading.sm_clock_mhz and reading.sm_clock_max_mhz:
        parts.append(f"{reading.sm_clock_mhz} of {reading.sm_clock_max_mhz} MHz")
    return ", ".join(parts)
