"""Filters that format figures. They are built into every template. An unknown figure is a dash, never a zero."""

import html
import re
from datetime import datetime, timedelta

from django import template
from django.utils import timezone
from django.utils.html import escape
from django.utils.safestring import mark_safe

from gpulse.alerts.incidents.figure_labels import figure_label
from gpulse.common.durations import describe_duration, describe_ms, describe_precisely, format_duration
from gpulse.common.money import format_money
from gpulse.common.sizes import GIB, describe_size
from gpulse.core.timeseries.store import to_ms

register = template.Library()
_CODE_SPAN = re.compile(r"`([^`]+)`|(?<!\S)--[a-z][\w=-]*")
_GPU_LIST = re.compile(r"GPU \d+(?:, GPU \d+)+$")
UNKNOWN = "\u2013"

register.filter(figure_label)


@register.filter
def size(value: object) -> str:
    return describe_size(value) if isinstance(value, int | float) else UNKNOWN


@register.filter
def gib(value: object, decimals: int = 1) -> str:
    return f"{value / GIB:,.{decimals}f}" if isinstance(value, int | float) else UNKNOWN


@register.filter
def gpu_range(text: str) -> str:
    """Shorten a closing list such as "GPU 0, GPU 1, GPU 2" to "GPUs 0 to 2", or to "GPUs 0, 2" if it has gaps."""
    if not (found := _GPU_LIST.search(text)):
        return text
    indexes = [int(label.removeprefix("GPU ")) for label in found[0].split(", ")]
    is_range = len(indexes) > 2 and indexes == list(range(indexes[0], indexes[-1] + 1))
    listed = f"{indexes[0]} to {indexes[-1]}" if is_range else ", ".join(map(str, indexes))
    return f"{text[: found.start()]}GPUs {listed}"


@register.filter
def figure(value: object, unit: str = "") -> str:
    """Format a number with its unit. A long time in ` ms` or ` s` moves to a larger unit."""
    if not isinstance(value, int | float):
        return UNKNOWN
    if unit == " ms":
        return describe_ms(value)
    if unit == " s" and value >= 120:
        return describe_precisely(timedelta(seconds=value))
    return (f"{value:,.0f}" if abs(value) >= 10 or value == int(value) else f"{value:.1f}") + unit


@register.filter
def dollars(value: object) -> str:
    return format_money(value) if isinstance(value, int | float) else UNKNOWN


@register.filter
def yes_no(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else UNKNOWN


@register.filter
def known(value: object) -> object:
    return UNKNOWN if value is None or value == "" else value


@register.filter
def prose(text: str) -> str:
    """Escape the text, and wrap command-line flags and anything in backticks in <code>."""
    return mark_safe(_CODE_SPAN.sub(lambda match: f"<code>{match[1] or match[0]}</code>", escape(text)))


@register.filter
def sentence(problem: object) -> str:
    """Turn a one-line error into a sentence. A name or flag at its start keeps its case."""
    first, space, rest = str(problem).removesuffix(".").partition(" ")
    return f"{first.capitalize() if first.isalpha() and first.islower() else first}{space}{rest}."


@register.filter
def duration(value: timedelta) -> str:
    return format_duration(value)


@register.filter
def precise_duration(value: timedelta) -> str:
    """Format a duration for reading, as `1 min 30 s`. `duration` gives the form that is typed, `90s`."""
    seconds = value.total_seconds()
    return describe_ms(seconds * 1000) if seconds < 60 and seconds % 1 else describe_precisely(value)


@register.filter
def milliseconds(value: timedelta) -> float:
    return value / timedelta(milliseconds=1)


@register.filter
def rough_duration(value: timedelta) -> str:
    return describe_duration(abs(value))


@register.filter
def time_left(end: datetime, now: datetime) -> str:
    return describe_duration(end - now)


@register.filter
def seconds(value: int) -> str:
    return describe_precisely(timedelta(seconds=value))


@register.filter
def age(moment: object, suffix: str = " ago") -> str:
    """Render how long ago `moment` was. static/live.js keeps the age counting, even when no update arrives."""
    if not isinstance(moment, datetime):
        return "never"
    iso, suffix = moment.isoformat(timespec="seconds"), html.escape(suffix)
    return mark_safe(
        f'<time datetime="{iso}" title="{iso[:10]} {iso[11:19]} UTC" data-ms="{to_ms(moment)}" data-suffix="{suffix}">'
        f"{describe_duration(timezone.now() - moment)}{suffix}</time>"
    )
