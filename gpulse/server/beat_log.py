"""Beat logs some 200 lines for each task that Redis does not take, several times a second."""

import logging

_REPEAT_SECONDS = 60


class OneLineAMinute(logging.Filter):
    _said_at = float("-inf")

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.exc_info:
            return True
        if 0 <= record.created - self._said_at < _REPEAT_SECONDS:
            return False
        self._said_at = record.created
        record.msg, record.args, record.exc_info = "Workers get no work: %s", (record.exc_info[1],), None
        return True
