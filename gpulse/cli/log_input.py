"""Opens the log that a command is given."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from gpulse.common.errors import InputError
from gpulse.diagnosis.logs.decoding import MAX_LOG_BYTES, PIECE_BYTES, LogError, too_large


@contextmanager
def open_log(name: str) -> Iterator[Iterator[bytes]]:
    """Yield the log as chunks of bytes. The name `-` means standard input. A read error becomes an InputError."""
    label = "standard input" if name == "-" else name
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_LOG_BYTES:
                raise too_large()
            if file.isatty():
                print("Paste the log, then press Ctrl-D.", file=sys.stderr)
            yield iter(lambda: file.read(PIECE_BYTES), b"")
    except OSError as error:
        raise InputError(f"{label}: {(error.strerror or 'cannot be read').lower()}") from None
    except LogError as error:
        raise InputError(f"{label}: {error}") from None
