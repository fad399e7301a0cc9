"""Calls that go wrong. The probe process imports this module, so it must not import Django."""

import threading


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


async def reports(make_event, *arguments):
    yield make_event(*arguments)


def unpicklable():
    return threading.Lock()
