"""Finds strings that look randomly generated, as keys and tokens do, among the names and hashes of a log.

Shannon entropy cannot tell a short key from a long class name, since both repeat few characters. Pairs of letters can:
most pairs in a name are common in English, and most pairs in a key are not.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

# The 200 most frequent of the 676 pairs, in technical English.
_PAIRS = """
ab ac ad ag ai al am an ap ar as at au ay ba be bi bl bo br bu ca cc ce ch ci ck cl co cr ct cu da de di do ds du ea ec
ed ee ef eg el em en ep er es et ev ex fa fe ff fi fl fo ge gi gn gr ha he hi ho ia ib ic id ie if ig il im in io ip ir
is it iv iz ke la ld le li ll lo ls lt lu ly ma me mi mm mo mp mu na nc nd ne nf ng ni nn no ns nt nv oa oc od og ok ol
om on oo op or os ot ou ov ow pa pe pi pl po pp pr ps pt pu qu ra rc rd re ri rk rm rn ro rr rs rt ru rv ry sa sc se sh
si sl so sp ss st su ta tc te th ti tl to tr ts tt tu ty ua ub uc ud ue ui ul um un up ur us ut va ve vi wa we wi xp ze
"""
_COMMON_PAIRS = frozenset(_PAIRS.split())
_MIN_RANDOM_CHARACTERS = 20
_MIN_MIXED_CASE_CHARACTERS = 14  # the punctuation of base64 splits a key, and some pieces are too short to judge
_MIN_PIECE_CHARACTERS = 7  # shorter pieces look random in any model's name, such as A22B or Q4_K_M
_MIN_WORD_CHARACTERS = 4
_CONTEXT_CHARACTERS = 40

# The alphabets of base64 and of URL-safe base64.
_CANDIDATE = re.compile(rf"(?<![\w+/-])[\w+/-]{{{_MIN_RANDOM_CHARACTERS},}}+={{0,2}}", re.ASCII)
_PIECE = re.compile(r"[A-Za-z0-9]+")
_HEX = re.compile(r"(?i)(?:0x)?[0-9a-f]+")
_LEADING_HASH = re.compile(r"[0-9a-f]{32}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MANGLED_SYMBOL = re.compile(r"_{1,2}Z[A-Z]{0,4}(?:\d|St)")
_COMMIT_HASH_CHARACTERS = 40
_MIN_HEX_KEY_CHARACTERS = 32
_AFTER_CREDENTIAL = re.compile(
    r"(?i)(?:key|token|secret|password|credentials?|unauthori[sz]ed)(?:\W{1,4}(?:is|was|for|provided))?\W{1,4}$"
)
_AFTER_IDENTIFIER = re.compile(
    r"(?i)(?:sha\d*|md5|hash|digest|checksum|etag|commit|revision|container|docker|containerd|cri-o|sandbox|request"
    r"|node|actor|task|worker|group|expected|got|(?<![a-z])(?:uu)?id|(?-i:I[Dd]))\W{1,4}$"
)


def random_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the strings that may be keys, in order. The time taken is linear in the text."""
    for candidate in _CANDIDATE.finditer(text):
        start, word = candidate.start(), candidate[0].rstrip("=")
        if _HEX.fullmatch(word) or _UUID.fullmatch(word):
            if _is_hex_key(word, text[max(0, start - _CONTEXT_CHARACTERS) : start]):
                yield start, start + len(word)
        elif not _MANGLED_SYMBOL.match(word) and (span := _random_part(candidate[0])):
            yield start + span[0], start + span[1]


def _is_hex_key(word: str, before: str) -> bool:
    """Return whether a UUID or a hexadecimal string is a key. Only its length and the word before it can tell."""
    if _AFTER_CREDENTIAL.search(before):
        return True
    if word.isdigit() or _UUID.fullmatch(word) or len(word) == _COMMIT_HASH_CHARACTERS:
        return False
    return len(word) >= _MIN_HEX_KEY_CHARACTERS and not _AFTER_IDENTIFIER.search(before)


def _random_part(candidate: str) -> tuple[int, int] | None:
    """Return the span of the random pieces, widened up to the nearest words, so that a path keeps its directories."""
    pieces = list(_PIECE.finditer(candidate))
    random = [piece for piece in pieces if _is_random(piece[0])]
    letters = "".join(piece[0] for piece in random)
    is_mixed_case = letters not in (letters.lower(), letters.upper())
    if len(letters) < (_MIN_MIXED_CASE_CHARACTERS if is_mixed_case else _MIN_RANDOM_CHARACTERS):
        return None
    words = [piece for piece in pieces if _is_word(piece[0])]
    start = max((word.end() + 1 for word in words if word.end() < random[0].start()), default=0)
    end = min((word.start() - 1 for word in words if word.start() > random[-1].end()), default=len(candidate))
    return (start, end) if end - start >= _MIN_RANDOM_CHARACTERS else None


def _is_random(piece: str) -> bool:
    is_hash = _HEX.fullmatch(piece) or _LEADING_HASH.match(piece)
    return len(piece) >= _MIN_PIECE_CHARACTERS and not is_hash and _common_share(piece) < 0.5


def _is_word(piece: str) -> bool:
    return len(piece) >= _MIN_WORD_CHARACTERS and piece.isalpha() and piece[1:].islower() and not _is_random(piece)


def _common_share(piece: str) -> float:
    """Return the share of neighbouring characters that are two digits, or a common pair within one word."""
    common = sum(
        (first + second).isdigit()
        or ((first + second).lower() in _COMMON_PAIRS and not (first.islower() and second.isupper()))
        for first, second in pairwise(piece)
    )
    return common / (len(piece) - 1)
