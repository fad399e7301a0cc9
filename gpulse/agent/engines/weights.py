"""The size of a model's weights, in a folder as its engine sees it."""

import re

from gpulse.agent.engines.files import ProcessFiles
from gpulse.agent.procfs import list_directory
from gpulse.diagnosis.memory.checkpoint import checkpoint_bytes, is_shard

_SHARD_NAME = re.compile(rb':\s*"([^"/]{1,200}\.(?:safetensors|bin))"')
_MAX_INDEX_BYTES = 64 * 1024 * 1024
_CHUNK_BYTES = 256 * 1024


def weight_bytes(folder: str, files: ProcessFiles) -> int | None:
    """None while a download is incomplete."""
    if folder.endswith(".gguf"):
        return None if is_shard(folder) else files.size(folder)
    path = files.locate(folder)
    return checkpoint_bytes(
        list_directory(path) if path else [],
        lambda name: files.size(f"{folder}/{name}"),
        lambda index: _shards_in_index(f"{folder}/{index}", files),
    )


def _shards_in_index(name: str, files: ProcessFiles) -> set[str]:
    """The index of a large mixture of experts is tens of megabytes, so it is not parsed whole."""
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
    return {one.decode(errors="replace") for one in found}
