"""Sends incidents to Teams, Discord, Telegram, ntfy and others through Apprise, which is imported only when used."""

import logging
import re
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AfterValidator, Field

from gpulse.alerts.models import ClosedAs
from gpulse.alerts.receivers import message_text
from gpulse.alerts.receivers.base import DeliveryFailed, Notice, ReceiverConfig
from gpulse.alerts.receivers.transport import addresses_of, in_thread

# An allow-list, since any release of Apprise may add a scheme that runs a program or reaches a local device.
_AT_A_FIXED_HOST = {
    *("discord", "tgram", "telegram", "gchat", "wxteams", "webex", "pover", "pbul"),
    *("feishu", "lark", "dingtalk", "wecombot", "line"),
}
_AT_THE_USERS_HOST = {
    scheme + ending
    for scheme in ("workflow", "ntfy", "gotify", "mmost", "rocket", "signal", "bark", "nctalk", "json", "apprise")
    for ending in ("", "s")
}
_SCHEMES = _AT_A_FIXED_HOST | _AT_THE_USERS_HOST
# These options read a file, follow redirects, or let Apprise retry or hide a failure that gpulse must handle.
_REFUSED_OPTION = re.compile(r"[?&;][\s+]*(template|keyfile|redirect|optional|retry|wait|overflow)[\s+]*(=|&|;|$)")
_MAX_BYTES = 3500
_STEP_SECONDS = 10


def _open(url: str) -> Any:
    # Both libraries log URLs, which contain the receiver's key.
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).propagate = False
    import apprise

    asset = apprise.AppriseAsset(app_id="gpulse", async_mode=False, image_url_mask="", image_url_logo="")
    service = apprise.Apprise.instantiate(url, asset=asset)
    if service is not None:
        service.redirects = False
        service.socket_connect_timeout = service.socket_read_timeout = _STEP_SECONDS
    return service


def _scheme(url: str) -> str:
    return url.partition("://")[0].lower()


def _usable(url: str) -> str:
    if len(url) > 2000 or not url.isprintable() or " " in url:
        raise ValueError("must be one URL of at most 2000 characters, with no spaces")
    if _scheme(url) not in _SCHEMES:
        raise ValueError(f"must be an Apprise URL with one of the schemes {', '.join(sorted(_SCHEMES))}")
    if option := _REFUSED_OPTION.search(unquote(url).lower()):
        raise ValueError(f"must not set {option[1]}")
    if _open(url) is None:
        raise ValueError("is not a URL that Apprise understands")
    return url


class Apprise(ReceiverConfig):
    kind = "apprise"
    title = "Apprise"
    deadline_seconds = 30

    url: Annotated[str, AfterValidator(_usable)] = Field(
        "",
        repr=False,
        title="Apprise URL",
        description="Such as workflows://HOST/WORKFLOW/SIGNATURE for Teams, discord://ID/TOKEN, tgram://TOKEN/CHAT"
        " or ntfys://HOST/TOPIC.",
    )

    @property
    def origin(self) -> object:
        return None  # its only secret is the URL itself

    async def send(self, notices: Sequence[Notice]) -> None:
        service = await in_thread(lambda: _open(self.url))
        if _scheme(self.url) in _AT_THE_USERS_HOST and service.host and getattr(service, "mode", None) != "cloud":
            await addresses_of(service.host.strip("[]"), service.port or 443)
        if not await in_thread(lambda: _notify(service, notices)):
            raise DeliveryFailed("Apprise could not deliver it")


def _notify(service: Any, notices: Sequence[Notice]) -> bool:
    import apprise

    worst = message_text.latest(notices)[0].incident
    tone = {"critical": "failure"}.get(worst.severity, worst.severity)
    if worst.resolved_at:
        tone = "success" if worst.closed_as == ClosedAs.RECOVERED else "info"
    # Stay well under the limit: Apprise adds escapes, and then truncates from the end, where the link is.
    limit = min(service.body_maxlen * 3 // 4, _MAX_BYTES)
    is_markdown = service.notify_format == "markdown"
    text = _as_markdown(notices, limit) if is_markdown else message_text.body(notices, limit)
    return bool(
        apprise.Apprise(service).notify(text, notify_type=tone, body_format="markdown" if is_markdown else "text")
    )


def _as_markdown(notices: Sequence[Notice], limit: int) -> str:
    """Return the message as Markdown. Apprise's own conversion would also escape the link to the incident.

    Text from incidents goes through `defuse` first, so only gpulse's own link can start a line with a URL scheme.
    """
    text = message_text.body(
        notices, limit, escape=lambda line: re.sub(r"[\\*_`\[\]]", r"\\\g<0>", message_text.defuse(line))
    )
    lines = filter(None, text.splitlines())
    return "\n\n".join(re.sub(r"^https?://.*", r"[Open in gpulse](\g<0>)", line) for line in lines)
