"""Samples prompts from ShareGPT and JSONL files of any size, keeping only the sample in memory."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import Literal, TextIO

from gpulse.bench.errors import BadInput
from gpulse.bench.plan import MAX_TOKENS
from gpulse.bench.prompts import Prompt
from gpulse.common.text import open_text

_BYTES_PER_TOKEN = 4
_BLOCK_CHARACTERS = 2**20
MAX_ENTRY_CHARACTERS = 16 * 2**20
_ENTRY_START = re.compile(r"[^\s,\[\]]")

DatasetFormat = Literal["sharegpt", "custom"]


@dataclass(frozen=True)
class Dataset:
    name: DatasetFormat
    prompts: list[Prompt]
    usable: int  # the number of usable prompts in the part of the file that was read


def read_dataset(
    path: Path, name: DatasetFormat, limit: int, output_tokens: int | None, random: Random | None
) -> Dataset:
    """Read up to `limit` prompts. Raises BadInput.

    If `output_tokens` is None, each entry gives its own output length. If `random` is None, the first entries are taken
    in order.
    """
    convert = _from_sharegpt if name == "sharegpt" else _from_custom
    try:
        with path.open("rb") as binary:
            entries = enumerate(_entries(open_text(binary)), start=1)
            prompts = (prompt for number, entry in entries if (prompt := convert(entry, output_tokens, number)))
            sample, usable = _sample(prompts, limit, random)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if not sample:
        wanted = "conversation of two turns with a prompt of 4 to 1024 tokens" if name == "sharegpt" else "prompt"
        raise BadInput(f"{path} holds no {wanted}")
    return Dataset(name, sample, usable)


def _sample(prompts: Iterator[Prompt], limit: int, random: Random | None) -> tuple[list[Prompt], int]:
    """Return a reservoir sample of the prompts, and how many were read."""
    sample = list(islice(prompts, limit))
    count = len(sample)
    if random:
        for prompt in prompts:
            count += 1
            if (index := random.randrange(count)) < limit:
                sample[index] = prompt
        random.shuffle(sample)
    return sample, count


def _entries(file: TextIO) -> Iterator[object]:
    """Yield the items of a JSON list or of JSON lines, reading one block at a time."""
    decoder, text, end, number = json.JSONDecoder(), "", 0, 1
    while True:
        found = _ENTRY_START.search(text, end)
        start = found.start() if found else len(text)
        try:
            entry, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            pending = text[start:]
            more = file.read(max(_BLOCK_CHARACTERS, len(pending))) if len(pending) < MAX_ENTRY_CHARACTERS else ""
            if not more:
                if len(pending) >= MAX_ENTRY_CHARACTERS:
                    too_long = f"is over {MAX_ENTRY_CHARACTERS // 2**20} MiB"
                    raise BadInput(f"entry {number} is not valid JSON, or {too_long}") from None
                if pending:
                    raise BadInput(f"entry {number} is not valid JSON") from None
                return
            text, end = pending + more, 0
        else:
            number += 1
            yield entry


def _estimated_tokens(text: str) -> int:
    return max(round(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN), 1)


def _from_sharegpt(entry: object, output_tokens: int | None, number: int) -> Prompt | None:
    match entry:
        case {"image": str()} | {"video": str()}:
            raise BadInput(f"entry {number} has an image or a video, and gpulse sends only text")
        case {"conversations": [{"value": str(question)}, {"value": str(answer)}, *_]}:
            prompt = Prompt(question, _estimated_tokens(question), output_tokens or _estimated_tokens(answer))
        case _:
            return None
    # These are the length bounds within which `vllm bench serve` keeps a conversation.
    is_kept = 4 <= prompt.input_tokens <= 1024 and prompt.input_tokens + prompt.output_tokens <= 2048
    return prompt if is_kept and (output_tokens or prompt.output_tokens >= 4) else None


def _from_custom(entry: object, output_tokens: int | None, number: int) -> Prompt:
    if not isinstance(entry, dict) or not isinstance(text := entry.get("prompt"), str) or not text:
        raise BadInput(f'entry {number} has no text under "prompt"')
    length = str(output_tokens or entry.get("output_tokens")).removesuffix(".0")
    if not re.fullmatch(r"[0-9]{1,9}", length) or not 1 <= int(length) <= MAX_TOKENS:
        raise BadInput(f'entry {number} needs a whole number of at least 1 under "output_tokens"')
    return Prompt(text, _estimated_tokens(text), int(length))
