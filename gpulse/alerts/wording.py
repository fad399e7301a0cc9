"""Derives an incident's title, first action and cause in words from its stored text.

They are not stored, so incidents of older releases have them too. A rule needs an entry only if its wording is long.
"""

import re
import textwrap
from functools import lru_cache

from gpulse.alerts.incidents.figure_labels import figure_label

_MAX_TITLE_LENGTH = 100  # reached only with very long names
_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)\.(?=\s+(?![a-z])|\s+(?:gpulse|vLLM|llama)|\s*$)")
_CODE_SPAN = re.compile(r"`[^`]*`")
# Where a summary goes on from what is wrong to its details. "but" and "that" never end a title: the fault follows them.
_DETAILS = re.compile(r"[:;] |\.(?: |$)|, (?:and|so|over) [a-z]| at this load")
_PROCESS_DETAILS = re.compile(r" \((?:pid|port) [^()]*\)")
_COMMAND = re.compile(r"\b[Rr]un `([^`]+)`")
_EXPLANATION = re.compile(r"(?:An?|The|Its?|This|That|They|There) [^:;]*")
# A first clause that is too long for a title -> its short form. The summary keeps what is left out.
_SHORT_FORMS = [
    (re.compile(pattern), short_form)
    for pattern, short_form in {
        r"^A worker of an engine that has ended .* on (\S+)$": r"Orphaned worker on \1",
        r"^(\d+) workers whose engine has ended .* on (\S+)$": r"\1 orphaned workers on \2",
        r" is slower than its peers? because .*": " gets too much traffic",
        r"( slower) than (?:its peers?|at its start|when gpulse .*)$": r"\1",
        r"^The (.+?) of (\S+) .*has fallen since its start$": r"\2's \1 has fallen",
        r"^The (\w+ memory) of (\S+) .*is climbing steadily$": r"\2's \1 keeps growing",
        r"^The (\w+ memory) in use on (\S+) is climbing steadily$": r"\2's \1 keeps growing",
        r"(?:time to first token|inter-token latency) \((\w+)\)": r"\1",
        r"( is over its SLO) of .*": r"\1",
        r" is far above its usual .*": " is far above usual",
        r" is burning the error budget of its SLO$": " is burning its error budget",
        r" gets more requests than it can serve$": " is saturated",
        r" fails more than (\S+) of its requests$": r" fails over \1 of requests",
        r" still serves, but lacks ": " lacks ",
        r"^(\S+) still serves, but its replicas .*": r"\1's replicas cannot be listed",
        r"^(\S+) still serves, but the state of .*": r"\1 has a replica in an unknown state",
        r"( is still loading), .*": r"\1",
        r"(replicas serve) \d+ (different models)$": r"\1 \2",
        r" gives a wrong answer to the probe$": " gives a wrong answer",
        r" gives embeddings that are .*": " gives invalid embeddings",
        r" was stopped or restarted on purpose$": " was stopped on purpose",
        r" has failed (\d+) of its last (\d+) jobs$": r" failed \1 of \2 jobs",
        r" is billed for (\d+) (workers?) with no job .*": r" pays for \1 idle \2",
        r"^(\S+) at .*?(leaves only .+?) (?:of|spare on) .*": r"\1 \2 spare",
        r"^(\S+) holds .*, against a budget of .*": r"\1 is over its memory budget",
        r"^The kernel on (\S+) killed (.+) (?:at its memory limit|as the host .*|for lack of RAM)$": (
            r"\2 was OOM-killed on \1"
        ),
        r"^The NVIDIA driver on (\S+)": r"\1's driver",
        r"^The agent on (\S+) has lost .*": r"\1's agent lost access to the GPUs",
        r"^(\S+) is running, but gpulse no longer knows its key$": r"\1's key is no longer known",
        r"^The discovery rule ": "Discovery rule ",
        r"( needs a reset) to retire bad memory$": r"\1",
        r" could not remap a bad row of memory$": " failed a row remap",
        r" has \d+ new uncorrected memory errors?$": " has ECC errors",
        r" has lost (\d+) of its (\d+) NVLinks$": r" lost \1 of \2 NVLinks",
        r"^(\S+) (GPU \d+)'s PCIe link has narrowed from \S+ to ": r"\2 on \1 is down to PCIe ",
        r"^(\S+)'s NVSwitch at .* reported the fatal ": r"\1's NVSwitch reported ",
        r"^(InfiniBand on \S+ is down) at .*": r"\1",
        r"^.+ is throttling (\S+) (GPU \d+)$": r"\2 on \1 is throttled",
        r"^.+ is throttling (\S+) GPU .*": r"GPUs on \1 are throttled",
        r"^There is no vGPU licence for (\S+) .*": r"\1 has no vGPU licence",
        r"^(\d+ incidents of \S+) \(.*": r"\1",  # a mass outage that an older release stored
        r"^(\d+ (?:node|endpoint)s? (?:is|are) .+?) and \d+ .*": r"\1, and more",
    }.items()
]

# The causes whose own words do not say enough.
_CAUSES = {
    "cgroup-limit": "The memory limit of its container or job",
    "common-cause": "Probably something that they share",
    "engine-hang": "The engine stopped making progress",
    "fell-off-bus": "The GPU fell off the PCIe bus",
    "gpulse-network": "Probably gpulse's own network",
    "host-oom-kill": "Killed for lack of host RAM",
    "name-not-found": "The host name does not resolve",
    "no-kv-memory": "No GPU memory is left for the KV cache",
    "not-listed": "The driver no longer lists the GPU",
    "oom-loading-weights": "Out of GPU memory while loading weights",
    "oom-runtime": "Out of GPU memory while serving",
    "oom-warmup": "Out of GPU memory while warming up",
    "overcommitted": "The engines ask for more memory than the GPU has",
    "probe-killed-startup": "Terminated while starting, as by a liveness or startup probe",
    "reserved-memory": "The driver reserves much of the GPU's memory",
    "severe-burn": "Far more requests miss the SLO than it allows",
    "startup-free-memory": "Too little GPU memory was free at start-up",
    "sustained-burn": "More requests miss the SLO than it allows",
    "thermal": "Overheating",
    "unknown": "Not known",
    "will-not-restart": "Other processes hold the memory that a restart needs",
}


@lru_cache(maxsize=4096)
def title_of(summary: str, endpoint: str | None, node: str | None) -> str:
    """Return the summary's first clause, which says what is wrong and where, in about 40 characters."""
    text = " ".join(summary.split())
    if endpoint:
        # A replica's key is a long URL or pod name.
        replica = f"{endpoint} on {node}" if node else f"A replica of {endpoint}"
        text = re.sub(rf"^{re.escape(endpoint)} \(\S+\)(?: on .+?(?= is | decodes ))?", lambda _: replica, text)
        if node:
            text = re.sub(rf"^({re.escape(endpoint)} on )GPUs? [\d, and]+ of (?={re.escape(node)} )", r"\1", text)
    text = _PROCESS_DETAILS.sub("", text)
    if node:
        text = re.sub(rf"^({re.escape(node)}) (GPU \d+)(?= )", r"\2 on \1", text)
    title = (_DETAILS.split(text, maxsplit=1)[0] or text)[: 4 * _MAX_TITLE_LENGTH]
    for pattern, short_form in _SHORT_FORMS:
        title = pattern.sub(short_form, title, count=1)
    if len(title) <= _MAX_TITLE_LENGTH:
        return title
    return textwrap.wrap(title[: 2 * _MAX_TITLE_LENGTH], _MAX_TITLE_LENGTH - 1, break_on_hyphens=False)[0] + "…"


def adds_to_title(summary: str, title: str) -> bool:
    """Return whether the summary has a word that its title lacks."""
    return not set(summary.split()) <= set(title.split())


@lru_cache(maxsize=4096)
def first_action_of(fix: str) -> str:
    """Return the fix up to the end of its first instruction, with any explanation that comes before it."""
    masked = _CODE_SPAN.sub(lambda span: "`" * len(span[0]), fix)  # a full stop in a command ends no sentence
    start = 0
    for end in _SENTENCE_END.finditer(masked):
        if not _EXPLANATION.fullmatch(masked[start : end.start()].strip()):
            return fix[: end.end()]
        start = end.end()
    return fix


def command_in(fix: str) -> str:
    """Return the first command that the fix says to run, or an empty string."""
    return found[1] if (found := _COMMAND.search(fix)) else ""


def cause_in_sentence(code: str) -> str:
    """Return a cause's words as they are written inside a sentence."""
    words = describe_cause(code)
    return words[0].lower() + words[1:] if words[1:2].islower() and not words.startswith("Xid") else words


def describe_cause(code: str) -> str:
    """Return a cause's code as words: `kv-cache-too-small` becomes "KV cache too small"."""
    return _CAUSES.get(code) or figure_label(code.replace("-", "_"))
