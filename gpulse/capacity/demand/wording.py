"""Figures and dates inside sentences."""

from datetime import date


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def day(moment: date) -> str:
    return f"{moment.day} {moment:%b}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
