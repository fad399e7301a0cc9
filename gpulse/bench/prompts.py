"""Generates random prompts of a given length in tokens, without a tokenizer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from random import Random

from gpulse.bench.plan import Plan

# These words are one token each in most vocabularies. They all have the same length, so that prompts stay even in size
# with other vocabularies too.
_COMMON_WORDS = """
able area army away baby back ball band bank base bill blue body book born call card care case cell city club cold come
cost dark data date deal deep door down draw drop each east easy edge even face fact fall farm fast feel film find fine
fire fish five food foot form four free full game girl give goal gold good grow hair half hand hard head hear heat help
high hold home hope hour idea join just keep kind king know land last late lead left less life like line list live long
look lost love main make mean meet mind more move name near need news next note open over page park part past plan play
read real rest road rock role room rule
"""
_WORD_OF_BYTE = [f" {word}" for word in _COMMON_WORDS.split()] * 2


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    input_tokens: int  # an estimate
    output_tokens: int
    adapter: str | None = None


@dataclass(frozen=True)
class TokenCalibration:
    """How many tokens the server counts for a prompt of random words."""

    tokens_per_word: float = 1
    fixed_tokens: float = 0  # special tokens, or a chat template


def random_words(count: int, random: Random) -> str:
    return "".join(map(_WORD_OF_BYTE.__getitem__, random.randbytes(count)))


def random_prompts(plan: Plan, calibration: TokenCalibration, random: Random) -> Iterator[Prompt]:
    """Yield random prompts without end.

    As in vLLM, the input length includes special tokens, but not the chat template or the shared prefix.
    """
    prefix_words = round(plan.prefix_len / calibration.tokens_per_word)
    prefix_seeds = [random.random() for _ in range(plan.num_prefixes)]
    included = 0 if plan.backend == "openai-chat" else calibration.fixed_tokens
    while True:
        input_tokens = _random_length(plan.input_len, plan.input_range_ratio, random)
        words = max(round((input_tokens - included) / calibration.tokens_per_word), 1)
        prefix = random_words(prefix_words, Random(random.choice(prefix_seeds))) if prefix_words else ""
        yield Prompt(
            prefix + random_words(words, random),
            round((prefix_words + words) * calibration.tokens_per_word + calibration.fixed_tokens),
            _random_length(plan.output_len, plan.output_range_ratio, random),
        )


def _random_length(length: int, ratio: float, random: Random) -> int:
    return random.randint(max(math.floor(length * (1 - ratio)), 1), math.ceil(length * (1 + ratio)))


def with_adapters(prompts: Iterator[Prompt], plan: Plan, random: Random) -> Iterator[Prompt]:
    """Assign one of the plan's LoRA adapters to each prompt."""
    if not plan.lora_modules:
        return prompts
    is_round_robin = plan.lora_assignment == "round-robin"
    return (
        replace(prompt, adapter=next_adapter if is_round_robin else random.choice(plan.lora_modules))
        for prompt, next_adapter in zip(prompts, cycle(plan.lora_modules))
    )
