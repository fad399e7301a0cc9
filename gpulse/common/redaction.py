"""Masks keys, tokens and prompts in text, by known patterns, and in log text also by how random they look.

Anyone who sends a request can put text in an engine's log, so every pattern here runs in linear time: each either has
a bounded length or consumes all that it scans.
"""

import re
from collections.abc import Iterable

from gpulse.common.random_strings import random_spans

REMOVED = "[removed]"

# A prompt can hold any quote or bracket, so its end cannot be found. The rest of its line is removed too.
_PROMPT = re.compile(
    r"""(
        (?: (?<!per_)prompts? | prompt_text | prompt_embeds | token_ids | input_ids | messages | conversation
          | \b(?:content|text|inputs?|outputs?|query|documents|instructions) )
        \\?["']? [ ]?[:=][ ]? (?=\\?["'\[({])
      | \binput_value=
      | \b(?:Received[ ]request|Generated[ ]response)[ ][^\s:]{1,200}+:?[ ]
      | \b(?:JSON|[Rr]equest)[ ]body:[ ]
      | \bDumping[ ]scheduler[ ]output[a-z ]{0,40}:[ ]
      | \bSchedulerOutput(?=\()
    ).+""",
    re.VERBOSE,
)
_QUOTED = r"""\\"[^"\n]*+"? | "(?>(?:\\.|[^"\n])*)"? | '(?>(?:\\.|[^'\n])*)'?"""
_HEADER = re.compile(r"""(?i)((?:authorization|cookie)\\?["']?[ ]?[:=][ ]?).+""")
_ASSIGNED = re.compile(
    rf"""(
        (?: api[-_ ]?keys?(?:[ ]provided)? | [-_]key | \bkey(?==) | secrets? | password | passwd | passphrase
          | credentials? | token | [-_](?:pass|pwd?|auth) | signature | \bsig(?==) )
        \\?["']? [ ]{{0,8}}[:=][ ]{{0,8}}
    )( \[removed\] | \[(?>(?:{_QUOTED}|[^\]\n])*)\]? | {_QUOTED} | \S+ )""",
    re.VERBOSE | re.IGNORECASE,
)
_NOT_A_SECRET = re.compile(r"(?:None|True|False|null|true|false)(?:[,;)}\]].*)?")
_FIGURE = re.compile(r"\d[\d,.]{0,10}[a-zA-Z]{0,3}[,;.)]?")
# Matches every word up to the next flag, since --api-key takes several values. Also matches a Python argument list.
_FLAG_VALUES = re.compile(
    r"""(--(?:[\w-]{0,40}(?:key|token|secret|password)|api[-_]ke?|hf[-_]t[oke]{0,3})["']?,?[ ])"""
    r"""[ ]*+(?!["']?--)\S+(?:[ ]++(?!["']?-)\S+)*"""
)
_BEARER = re.compile(r"(?i)(\bbearer[ ]{1,8})[\w.~+/=-]+")
_KNOWN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|(?:sk|nvapi|xox[abps]|glpat)-[\w-]{8,}|(?:rpa|gh[opsu]|github_pat)_\w{16,}"
    r"|gpulse_[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w.-]{20,}"
    r"|AIza[\w-]{35}|ya29\.[\w.-]{20,}|hv[sb]\.[\w-]{20,}|SG\.[\w-]{20,}\.[\w-]{20,}|dapi[0-9a-f]{32}|pypi-AgE[\w-]{20,}"
    r"|(?:gsk|r8|npm|ghr|api_org|[sr]k_(?:live|test)|whsec|do[opr]_v1|lsv2_(?:pt|sk))_[A-Za-z0-9]{20,}\w*"
    r"|(?:key|tok|token|secret|sk|pat|api)[-_][0-9a-f]{32,}"
    r"|(?:xai|pplx)-[A-Za-z0-9]{32,}|(?:dckr_pat|wandb_v1|glsa|tgp_v1)_[\w-]{20,})"
)
_QUERY = re.compile(r"""\?(?=[\w.%\[\]-]{1,80}=)[^\s"'<>]+""")
_USER_AND_PASSWORD = re.compile(r"""((?<![\w-])(?:-u|--(?:proxy-)?user)["']?,?[ =]?["']?)[^\s:"']{0,200}+:\S+""")
_URL = re.compile(r"""://[^\s"'<>]+""")
_HOST_AND_PATH = re.compile(r"(?:[^:@/]*+|\[[^\]]*+\])(?::\d+)?/")


def mask_text(text: str) -> str:
    """Return the text with each secret and prompt replaced by `[removed]`. Line breaks are kept."""
    text = _PROMPT.sub(rf"\1{REMOVED}", text)
    text = _HEADER.sub(rf"\1{REMOVED}", text)
    text = _URL.sub(_mask_url, text)
    text = _QUERY.sub(f"?{REMOVED}", text)
    text = _USER_AND_PASSWORD.sub(rf"\1{REMOVED}", text)
    text = _BEARER.sub(rf"\1{REMOVED}", text)
    text = _FLAG_VALUES.sub(rf"\1{REMOVED}", text)
    text = _ASSIGNED.sub(_mask_assigned, text)
    return _KNOWN_SHAPES.sub(REMOVED, text)


def mask_log_text(text: str) -> str:
    """Mask text from a log, where a secret may have no label. Settings use `mask_text`, as their names must stay."""
    text = mask_text(text)
    return mask_spans(text, random_spans(text))


def mask_unlabelled(text: str) -> str:
    """Mask only tokens of a known shape and random strings, for gpulse's own sentences that repeat a logged word."""
    text = _KNOWN_SHAPES.sub(REMOVED, text)
    return mask_spans(text, random_spans(text))


def mask_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Replace each span with `[removed]`. Spans that overlap are replaced as one."""
    pieces, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], REMOVED]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def has_prompt(text: str) -> bool:
    return bool(_PROMPT.search(text))


def _mask_assigned(match: re.Match[str]) -> str:
    name, value = match.groups()
    before = match.string[max(0, match.start() - 4) : match.start()]
    is_figure = before.endswith((" ", "/", "per_")) and name.lower().startswith("token:") and _FIGURE.fullmatch(value)
    return match[0] if is_figure or _NOT_A_SECRET.fullmatch(value) else name + REMOVED


def _mask_url(match: re.Match[str]) -> str:
    rest = match[0].removeprefix("://")
    # A password may hold a raw / or @, so the last @ counts unless a plain host and a path come before it.
    if "@" in rest and not _HOST_AND_PATH.match(rest):
        rest = f"{REMOVED}@{rest.rpartition('@')[2]}"
    url, mark, _ = rest.partition("?")
    # In a comma-separated list of URLs, a later URL may be the one with a password.
    first, separator, others = url.partition("://")
    if "@" in others:
        others = f"{REMOVED}@{others.rpartition('@')[2]}"
    return f"://{first}{separator}{others}{mark and '?' + REMOVED}"
