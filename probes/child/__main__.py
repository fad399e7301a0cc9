"""Starts the probe process. Its standard input is a socket to its parent, and it exits when that socket closes."""

import gc
import logging
import os
import socket
import sys
from contextlib import suppress

# A thread that waits for the GIL gets it after this long, so parsing a large response hardly delays a token.
_SWITCH_INTERVAL_SECONDS = 0.001


def main() -> None:
    # Make these imports fail. The second is httpx's command line, which would load Rich and Pygments.
    sys.modules.update(dict.fromkeys(["django", "httpx._main"]))  # type: ignore[arg-type]
    from probes.child.loops import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # a full collection then skips the imported modules, and takes well under a millisecond
    with suppress(EOFError, OSError):
        serve(socket.socket(fileno=0))
    os._exit(0)  # a normal exit would wait for DNS lookups that hang


if __name__ == "__main__":
    main()
