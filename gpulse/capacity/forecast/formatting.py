"""Formats numbers and dates for the forecast's sentences."""

from datetime import date


def format_amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_day(day: date) -> str:
    return f"{day.day} {day:%b}"


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
