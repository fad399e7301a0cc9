import io
from types import SimpleNamespace

import pytest

from gpulse.bench.cli.progress_bar import progress_display
from gpulse.bench.progress import RunProgress

REASON = "HTTP 500: [/bold] [red]no :smile:"
FAILED_STEP = SimpleNamespace(rate=2, passed=False, reason=REASON, result=SimpleNamespace(partial=False))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown_on(stream):
    display = progress_display(stream)
    display.show(RunProgress("preparing"))
    display.show(RunProgress("measuring", total=4, completed=1, failed=1, in_flight=2, rate=1, steps=(FAILED_STEP,)))
    display.close()
    return stream.getvalue()


@pytest.mark.parametrize(("stream", "term"), [(io.StringIO, "xterm"), (Terminal, "dumb")])
def test_a_pipe_or_a_dumb_terminal_gets_plain_lines_even_if_colour_is_forced(monkeypatch, stream, term):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert shown_on(stream()) == f"2 req/s failed: {REASON}\n1 req/s  50% 2/4, 0 s, 2 in flight, 1 failed\n"


def test_a_terminal_gets_a_bar_and_a_servers_error_is_not_read_as_markup(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    text = shown_on(Terminal())
    assert "━" in text and "2/4" in text and REASON in text
