"""Reads the benchmark's inputs that are not part of its plan: the URL, the credentials and the dataset."""

import os
import re
from argparse import Namespace
from pathlib import Path
from random import Random

from gpulse.bench.cli.plan import wants_whole_file
from gpulse.bench.datasets import Dataset, read_dataset
from gpulse.bench.plan import MAX_PROMPTS, Plan
from gpulse.clients.access import Access, validate_header_value
from gpulse.clients.addresses import base_url, url_for
from gpulse.clients.credential_files import read_ca
from gpulse.common.errors import InputError

_PROMPTS_FOR_A_SWEEP = 20_000


def url_of(flags: Namespace) -> str:
    if not flags.base_url and not 0 < flags.port < 2**16:
        raise InputError("--port must be from 1 to 65535")
    if not flags.base_url and "/" in flags.host:
        raise InputError("--host takes only a name or an IP address; give a URL as --base-url")
    try:
        return base_url(flags.base_url or url_for(flags.host.strip("[]"), flags.port), keep_path=True)
    except ValueError as error:
        problem = str(error).replace("as api_key", "in OPENAI_API_KEY or --header")
        raise InputError(f"{'--base-url' if flags.base_url else '--host'} {problem}") from None


def pairs(items: list[str], flag: str) -> dict[str, str]:
    split = [item.partition("=") for item in items]
    if not all(name.strip() and equals for name, equals, _ in split):
        raise InputError(f"{flag} takes NAME=VALUE")
    return {name.strip(): value.strip() for name, _, value in split}


def access_of(flags: Namespace) -> Access:
    headers, key = pairs(flags.header, "--header"), os.environ.get("OPENAI_API_KEY", "").strip()
    if not all(re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name) for name in headers):
        raise InputError("--header takes NAME=VALUE, with no space or colon in the name")
    if {"content-length", "transfer-encoding"} & {name.lower() for name in headers}:
        raise InputError("--header cannot set Content-Length or Transfer-Encoding")
    for source, value in (("OPENAI_API_KEY", key), *(("a --header value", value) for value in headers.values())):
        try:
            validate_header_value(value)
        except ValueError as error:
            raise InputError(f"{source} {error}") from None
    return Access(key, headers, read_ca("--ca-file", flags.ca_file, Path()) if flags.ca_file else "")


def with_dataset(flags: Namespace, plan: Plan) -> tuple[Plan, Dataset | None]:
    """Read the dataset, if there is one, and return it with the plan. The plan's number of prompts may be changed."""
    if not flags.dataset_path:
        return plan, None
    limit = MAX_PROMPTS if wants_whole_file(flags) else _PROMPTS_FOR_A_SWEEP if plan.sweep else plan.num_prompts
    output_tokens = plan.output_len if "output_len" in plan.model_fields_set else None
    random = None if flags.disable_shuffle else Random(plan.seed)
    dataset = read_dataset(Path(flags.dataset_path), flags.dataset_name, limit, output_tokens, random)
    if flags.no_oversample or wants_whole_file(flags):
        if plan.sweep:
            raise InputError("a sweep chooses how many prompts to send, so it takes no --no-oversample")
        plan = plan.model_copy(update={"num_prompts": len(dataset.prompts)})
    return plan, dataset
