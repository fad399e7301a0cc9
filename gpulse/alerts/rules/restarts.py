"""The rules about an engine's exit.

`oom-restart` is for an engine that ran out of memory, `crash-loop` for one that keeps exiting, and `engine-restart` for
any other exit.
"""

from dataclasses import replace

from fleet.models import Node
from fleet.naming import describe_process
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, ExitRecord, NoFinding, Recovered, RuleContext, RuleVerdict, utc_text
from gpulse.alerts.rules.exit_reasons import EngineExit, ExitReason
from gpulse.alerts.rules.exits import ServerExits, exits_by_server
from gpulse.alerts.rules.lost_replicas import finding_of
from gpulse.alerts.wording import cause_in_sentence
from gpulse.common.durations import describe_duration
from gpulse.common.sizes import describe_size
from gpulse.protocol.report import GpuBeforeExit, GpuProcess

_MAX_HOLDERS = 5
# The causes that mean an engine ran out of memory while running. They are reported as `oom-restart`, however often they
# recur.
_OOM_KILLS = ("host-oom-kill", "oom-runtime")
_READ_LOG = "If nobody restarted it on purpose, read the end of its log for the first error."
_READ_RUNNERS_LOG = (
    "Read the server's log for the runner's error. If the model's requests still fail, restart the server."
)
ExplainedExits = list[tuple[EngineExit, ExitReason | None]]


class OomRestart:
    name = "oom-restart"
    waits_for_pending = False
    is_urgent = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {
            subject: _restart(subject, server, context, of_memory=True)
            for subject, server in context.shared(exits_by_server).items()
        }


class EngineRestart:
    name = "engine-restart"
    waits_for_pending = False
    is_urgent = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {
            subject: _restart(subject, server, context, of_memory=False)
            for subject, server in context.shared(exits_by_server).items()
        }


class CrashLoop:
    name = "crash-loop"
    waits_for_pending = False
    is_urgent = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        verdicts: dict[str, RuleVerdict] = {}
        for subject, server in context.shared(exits_by_server).items():
            if server.endpoint and server.trouble and _is_in_loop(server):
                verdicts[subject] = finding_of(server.endpoint, server.trouble, "is in a crash loop", Severity.CRITICAL)
            elif _is_in_loop(server):
                verdicts[subject] = _finding(server, _explained(server), context)
            else:
                verdicts[subject] = _no_new_exit(server, context, is_stable=server.is_out_of_loop(context))
        return verdicts


def _explained(server: ServerExits) -> ExplainedExits:
    return [(exit, exit.explain(server.config_format)) for exit in server.exits]


def _most_informative(explained: ExplainedExits) -> tuple[EngineExit, ExitReason | None] | None:
    """Return the last exit with a known cause, so that a manual restart after a crash does not hide the crash."""
    return max(reversed(explained), key=lambda pair: (pair[1] is not None, not pair[0].may_be_deliberate), default=None)


def _is_in_loop(server: ServerExits) -> bool:
    last = _most_informative(_explained(server)) if server.looping else None
    return bool(server.looping) and not (last and last[1] and last[1].cause in _OOM_KILLS)


def _restart(subject: str, server: ServerExits, context: RuleContext, *, of_memory: bool) -> RuleVerdict:
    """Return the verdict on the exits that are no part of a crash loop, which has an incident of its own."""
    ended = context.loops_ended.get(subject)
    if _is_in_loop(server) or (subject in context.loops_ended and ended is None):
        return NoFinding.CANNOT_TELL
    ours = [
        (exit, reason)
        for exit, reason in _explained(server)
        if bool(reason and reason.memory) == of_memory and (ended is None or exit.at > ended)
    ]
    if ours:
        finding = _finding(server, ours, context)
        is_meant = all(exit.may_be_deliberate and not reason for exit, reason in ours)
        return _as_deliberate(finding, server, ours[-1][0]) if is_meant else finding
    return _no_new_exit(server, context, is_stable=server.is_stable(context))


def _no_new_exit(server: ServerExits, context: RuleContext, *, is_stable: bool) -> RuleVerdict:
    if back_at := server.back_at(context):
        return Recovered(back_at, is_stable)
    return NoFinding.CLEAR if is_stable else NoFinding.CANNOT_TELL


def _as_deliberate(finding: AlertFinding, server: ServerExits, last: EngineExit) -> AlertFinding:
    if (why := last.why_deliberate) is None:
        wait = "It showed no error, so this is no warning until it is clear that it was not redeployed."
        return replace(finding, severity=Severity.INFO, evidence=[*finding.evidence, wait])
    return replace(
        finding,
        cause="deliberate",
        severity=Severity.INFO,
        summary=f"{server.name} was stopped or restarted on purpose",
        evidence=[f"At {utc_text(last.at)} {last.how_we_know}.", why],
        fix="Nothing, if that was meant.",
    )


def _finding(server: ServerExits, explained: ExplainedExits, context: RuleContext) -> AlertFinding:
    exit, reason = _most_informative(explained) or (None, None)
    evidence = [f"{server.looping[0].upper()}{server.looping[1:]}."] if server.looping else []
    if exit:
        evidence.append(f"At {utc_text(exit.at)} {exit.how_we_know}.")
        if len(explained) > 1:
            evidence.append(
                f"It has exited {len(explained)} times in {describe_duration(context.settings.stable_after)}."
            )
        evidence += reason.evidence if reason else [_what_was_looked_at(exit)]
    node = (exit.node if exit else None) or server.node
    gpus_before = exit.gpus_before if exit else []
    labels = {gpu.uuid: gpu.label for gpu in node.known_gpus} if node else {}
    evidence += [
        _who_held(gpu_before, labels.get(gpu_before.uuid, gpu_before.uuid))
        for gpu_before in gpus_before
        if gpu_before.processes
    ]
    if node and not gpus_before and reason and reason.memory == "gpu" and node.is_live(context.now):
        evidence += _who_holds_now(node, server)
    of_runner = exit is not None and exit.is_of_runner and not server.looping
    what = "is in a crash loop" if server.looping else "lost a model's runner" if of_runner else "exited"
    # Ollama starts another runner at the next request, whereas llama.cpp's router may keep using the dead one.
    heals = of_runner and exit is not None and exit.launch.engine == "ollama"
    # A planned restart, such as the one that applies the fix, does not count as the crash's impact resuming.
    latest = next(
        (candidate for candidate, its_reason in reversed(explained) if its_reason or not candidate.may_be_deliberate),
        exit,
    )
    return AlertFinding(
        cause=reason.cause if reason else "unknown",
        severity=Severity.CRITICAL if (reason or server.looping) and not heals else Severity.WARNING,
        summary=f"{server.name} {what}. {reason.summary}"
        if reason
        else f"{server.name} {what}{' or restarted' * (not (server.looping or of_runner))}",
        evidence=evidence,
        fix=reason.fix if reason else _READ_RUNNERS_LOG if of_runner else _READ_LOG,
        snippet=reason.snippet if reason else "",
        figures={
            "restarts": max(len(explained), server.restarts),
            **(server.trouble.figures if server.trouble else {}),
            **(reason.figures if reason else {}),
        },
        log_lines=exit.log_lines if exit else (),
        happened_at=explained[-1][0].at if explained and (server.is_recovering or not server.looping) else None,
        endpoint=server.endpoint.row.name if server.endpoint else None,
        node=node.name if node else None,
        gpu=gpus_before[0].uuid if len(gpus_before) == 1 else None,
        since=(latest.last_seen_at or latest.at) if latest else None,
        until=server.back_at(context),
        replica=server.replica.row.key if server.replica else None,
        exits=[_record_of(*pair) for pair in explained],
    )


def _record_of(exit: EngineExit, reason: ExitReason | None) -> ExitRecord:
    how = f"{exit.how_we_know[:1].upper()}{exit.how_we_know[1:]}."
    if reason is None:
        return ExitRecord(exit.at, how, [exit.why_deliberate or _what_was_looked_at(exit)], exit.log_lines)
    details = [f"Cause: {cause_in_sentence(reason.cause)}.", *reason.evidence, f"Fix: {reason.fix}"]
    return ExitRecord(exit.at, f"{how} {reason.summary}", details, exit.log_lines)


def _what_was_looked_at(exit: EngineExit) -> str:
    if exit.termination:
        return "Its log shows no cause." if exit.log_lines else "Its log could not be had, so nothing says why."
    if exit.event is None:
        return "No agent saw it end, so there is no log to say why."
    if not exit.log_lines:
        return (
            "The kernel showed no out-of-memory kill. Give the agent --log-file, --docker or --journal-unit to have the"
            " engine's log read too."
        )
    return "Neither its log nor the kernel shows a cause."


def _holders(processes: list[GpuProcess]) -> str:
    largest = sorted(processes, key=lambda process: -(process.memory_used_bytes or 0))
    parts = [
        describe_process(process)
        + ("" if process.memory_used_bytes is None else f" with {describe_size(process.memory_used_bytes)}")
        for process in largest[:_MAX_HOLDERS]
    ]
    if len(largest) > _MAX_HOLDERS:
        parts.append(f"{len(largest) - _MAX_HOLDERS} more")
    return "; ".join(parts)


def _who_holds_now(node: Node, server: ServerExits) -> list[str]:
    """Name the processes on the node's GPUs, except the restarted engine, which had no part in the crash."""
    successor = server.running.launch_id if server.running else None
    lines = []
    for gpu in node.listed_gpus:
        if others := [process for process in gpu.processes or () if not successor or process.engine_id != successor]:
            lines.append(f"{node.name} GPU {gpu.index} is now held by {_holders(others)}.")
    return lines


def _who_held(gpu_before: GpuBeforeExit, label: str) -> str:
    return f"Just before, {label} was held by {_holders(gpu_before.processes)}."
