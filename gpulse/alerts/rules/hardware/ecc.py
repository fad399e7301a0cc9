"""A card's memory is failing: new errors that ECC could not correct, and rows that wait or failed to be remapped."""

from datetime import datetime

from pydantic import BaseModel

from fleet.models import Gpu
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict, clock
from gpulse.alerts.rules.hardware.readings import cards_of, identify
from gpulse.protocol import report as schema


class _Counter(BaseModel):
    last: int | None = None
    rise: int = 0

    def note(self, count: int | None) -> bool:
        """Whether it rose. A first sight is no rise, nor is the fall at a reset."""
        if count is None:
            return False
        step, self.last = 0 if self.last is None else max(0, count - self.last), count
        self.rise += step
        return step > 0


class _Errors(BaseModel):
    volatile: _Counter = _Counter()
    lifetime: _Counter = _Counter()  # which shows an error that a reboot wiped before it was reported
    rose_at: datetime | None = None


class _NodeErrors(BaseModel):
    cards: dict[str, _Errors] = {}


class EccErrors:
    name = "ecc-errors"
    waits_for_pending = False
    thresholds = {"new_errors": Threshold(1, "How many new uncorrected errors open it", least=1)}

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        for node in facts.picture.nodes:
            kept = facts.memory.recall(self.name, f"node:{node.pk}", _NodeErrors)
            kept.cards = {gpu.uuid: kept.cards.get(gpu.uuid) or _Errors() for gpu in node.cards}
            for gpu, reading in cards_of(node, facts):
                verdicts[f"gpu:{gpu.uuid}"] = self._verdict(gpu, reading, kept.cards[gpu.uuid], facts)
        return verdicts

    def _verdict(self, gpu: Gpu, reading: schema.Gpu | None, kept: _Errors, facts: Facts) -> Verdict:
        if reading is None or (reading.ecc_uncorrected_volatile, reading.ecc_uncorrected_lifetime) == (None, None):
            return NoFinding.CANNOT_TELL
        if kept.volatile.note(reading.ecc_uncorrected_volatile) | kept.lifetime.note(reading.ecc_uncorrected_lifetime):
            kept.rose_at = facts.now
        if kept.rose_at and facts.now - kept.rose_at > facts.settings.stable_after:
            kept.rose_at, kept.volatile.rise, kept.lifetime.rise = None, 0, 0
        rise = max(kept.volatile.rise, kept.lifetime.rise)
        if kept.rose_at is None or rise < (facts.limit(self, "new_errors", node=gpu.node.name) or 1):
            return NoFinding.CLEAR
        counts = {"since the driver was loaded": kept.volatile.last, "in its life": kept.lifetime.last}
        totals = " and ".join(f"{count} {span}" for span, count in counts.items() if count is not None)
        return Finding(
            "uncorrected-errors",
            Severity.CRITICAL,
            f"{gpu.node.name} {gpu.label} has {rise} new uncorrected memory error{'s' * (rise > 1)}",
            [identify(gpu), f"The count last rose at {clock(kept.rose_at)}. It has had {totals}."],
            "Move work off the card and reset it with nvidia-smi -r. If errors come back, have it replaced.",
            f"nvidia-smi -q -d ECC,ROW_REMAPPER -i {gpu.uuid}",
            figures={"new_errors": rise},
            node=gpu.node.name,
            gpu=gpu.uuid,
            happened_at=kept.rose_at,
        )


class RowRemap:
    name = "row-remap"
    waits_for_pending = True

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        cards = (card for node in facts.picture.nodes for card in cards_of(node, facts))
        return {f"gpu:{gpu.uuid}": _of_rows(gpu, reading) for gpu, reading in cards}


def _of_rows(gpu: Gpu, reading: schema.Gpu | None) -> Verdict:
    if reading is None or (reading.remap_failed, reading.remap_pending) == (None, None):
        return NoFinding.CANNOT_TELL
    if reading.remap_failed:
        cause, severity, what = "remap-failed", Severity.CRITICAL, "could not remap a bad row of memory"
        fix = "Take the card out of service, run nvidia-bug-report.sh and ask the vendor to replace it."
    elif reading.remap_pending:
        cause, severity, what = "remap-pending", Severity.WARNING, "needs a reset to retire bad memory"
        fix = "When convenient, move work off the card and reset it with nvidia-smi -r, or reboot."
    else:
        return NoFinding.CLEAR
    evidence = [identify(gpu)]
    if reading.remapped_rows_uncorrectable is not None:
        evidence.append(f"Rows remapped after uncorrected errors: {reading.remapped_rows_uncorrectable}.")
    snippet = f"nvidia-smi -q -d ROW_REMAPPER,PAGE_RETIREMENT -i {gpu.uuid}"
    summary = f"{gpu.node.name} {gpu.label} {what}"
    return Finding(cause, severity, summary, evidence, fix, snippet, node=gpu.node.name, gpu=gpu.uuid)
