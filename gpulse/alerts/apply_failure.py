"""Stores the error of a fleet file that the server had to start without."""

from gpulse.core.models import Setting

_SETTING = "apply-failure"


def store_apply_error(error: str) -> None:
    Setting.objects.update_or_create(name=_SETTING, defaults={"value": {"error": error}})


def clear_apply_error() -> None:
    Setting.objects.filter(name=_SETTING).delete()


def load_apply_error() -> str:
    stored = Setting.objects.filter(name=_SETTING).values_list("value", flat=True).first()
    return str(stored["error"]) if stored else ""
