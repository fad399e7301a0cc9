"""Measures the size of a model's weight files, as the engine's process sees them."""

import re

from gpulse.agent.engines.files import ProcessFiles
from gpulse.agent.procfs import list_directory
from gpulse.diagnosis.memory.checkpoint import checkpoint_bytes, is_shard

_SHARD_NAME = re.compile(rb':\s*"([^"/]{1,200}\.(?:safetensors|bin))"')
_MAX_INDEX_BYTES = 64 * 1024 * 1024
_CHUNK_BYTES = 256 * 1024


def weight_bytes(directory: str, files: ProcessFiles) -> int | None:
    """Return the size of one copy of the weights, or None while a download is incomplete."""
    if directory.endswith(".gguf"):
        return None if is_shard(directory) else files.size(directory)
    path = files.locate(directory)
    return checkpoint_bytes(
        list_directory(path) if path else [],
        lambda name: files.size(f"{directory}/{name}"),
        lambda index: _shards_in_index(f"{directory}/{index}", files),
    )


def _shards_in_index(name: str, files: ProcessFiles) -> set[str]:
    """Return the shard file names in a checkpoint index.

    The index of a large mixture-of-experts model is tens of megabytes, so it is scanned in chunks rather than parsed.
    """
    found: set[bytes] = set()
    path, tail = files.locate(name), b""
    if path is None or not 0 < (files.size(name) or 0) <= _MAX_INDEX_BYTES:
        return set()
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                found.update(_SHARD_NAME.findall(tail + chunk))
                tail = chunk[-256:]
    except OSError:
        return set()
    return {shard.decode(errors="replace") for shard in found}
