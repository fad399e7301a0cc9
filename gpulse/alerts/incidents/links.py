"""The URL that links in alerts start with: GPULSE_PUBLIC_URL, or else the one that the web server listens on."""

from urllib.parse import urlsplit

from django.conf import settings

from gpulse.clients.addresses import is_loopback
from gpulse.core.models import Setting

_SETTING = "served-url"
_served_url = ""  # cached in this process, so that links can be made while the database is unreachable


def store_served_url(url: str | None) -> None:
    """Store the URL that the web server listens on, for workers that may run on other machines."""
    global _served_url
    Setting.objects.update_or_create(name=_SETTING, defaults={"value": {"url": url or ""}})
    _served_url = url or ""


def load_served_url() -> str:
    global _served_url
    stored = Setting.objects.filter(name=_SETTING).values_list("value", flat=True).first()
    _served_url = stored["url"] if stored else ""
    return _served_url


def base_url() -> str:
    """Return the URL that links start with, or "" if none is known."""
    return str(settings.PUBLIC_URL or _served_url)


def link_to(path: str) -> str | None:
    return f"{url}{path}" if (url := base_url()) else None


def usable_link(url: str | None, *, is_receiver_local: bool) -> str | None:
    """Return the link, or None if it defaulted to loopback and the receiver is on another machine."""
    is_local_only = not settings.PUBLIC_URL and is_loopback(urlsplit(url or "").hostname or "")
    return None if is_local_only and not is_receiver_local else url
