"""The steps before measuring: find the model, wait for the endpoint, and calibrate prompt lengths."""

import asyncio
import time
from random import Random

from gpulse.bench.errors import CannotStart
from gpulse.bench.plan import Plan
from gpulse.bench.prompts import TokenCalibration, random_words
from gpulse.bench.sender import RequestSender

_RETRY_SECONDS = 1
_FEW_WORDS = 8
_QUICK_SECONDS = 5


async def wait_until_ready(plan: Plan, sender: RequestSender) -> str:
    """Wait until the endpoint responds, if the plan asks for that, and return the model id for the result."""
    if not plan.ready_timeout_seconds:
        return await _model_id(plan, sender)
    problem = "no response"
    try:
        async with asyncio.timeout(plan.ready_timeout_seconds):
            while True:
                try:
                    model_id = await _model_id(plan, sender)
                    record = await sender.probe(random_words(_FEW_WORDS, Random()))
                    if record.succeeded or record.completion_tokens:
                        return model_id
                    problem = record.error
                except CannotStart as error:
                    problem = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
    except TimeoutError:
        raise CannotStart(f"the endpoint was not ready within {plan.ready_timeout_seconds:g} s: {problem}") from None


async def _model_id(plan: Plan, sender: RequestSender) -> str:
    if named := plan.model or plan.served_model_name:
        return named
    sender.model, model_id = await sender.first_model()
    return model_id


async def calibrate(plan: Plan, sender: RequestSender) -> TokenCalibration | None:
    """Measure how many tokens the server counts per word, and how many it adds to each prompt.

    Both come from the `usage` in the responses to two prompts, which are short so that they fit any context length.
    Returns None if the counts are missing or implausible.
    """
    more_words = min(max((plan.input_len + plan.prefix_len) // 4, 16), 512)
    probes = (_prompt_tokens(sender, words) for words in (_FEW_WORDS, _FEW_WORDS + more_words))
    short, long = [await probe for probe in probes] if plan.max_concurrency == 1 else await asyncio.gather(*probes)
    if not short or not long or not 0.1 <= (per_word := (long - short) / more_words) <= 10:
        return None
    return TokenCalibration(per_word, max(short - _FEW_WORDS * per_word, 0))


async def _prompt_tokens(sender: RequestSender, words: int) -> int | None:
    started = time.perf_counter()
    record = await sender.probe(random_words(words, Random()))
    if record.error and not record.prompt_tokens and time.perf_counter() - started < _QUICK_SECONDS:
        record = await sender.probe(random_words(words, Random()))
    return record.prompt_tokens
