"""Sends incidents by email over SMTP, threaded by incident."""

import hashlib
import re
import smtplib
import socket
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from gpulse.alerts.receivers import message_text
from gpulse.alerts.receivers.base import DeliveryFailed, Notice, ReceiverConfig
from gpulse.alerts.receivers.transport import addresses_of, in_thread
from gpulse.clients.access import tls_context, validate_header_value
from gpulse.clients.addresses import as_ip, is_loopback

_PORTS = {"starttls": 587, "tls": 465, "none": 25}
_STEP_SECONDS = 15
_POLICY = SMTP.clone(cte_type="7bit")


def _valid_address(text: str) -> str:
    if len(text) > 254 or not re.fullmatch(r"[\w.+'=-]+@[\w.-]+", text, re.ASCII):
        raise ValueError("must be a plain email address, such as ops@example.com")
    return text


def _valid_host(text: str) -> str:
    if len(text) > 254 or not (re.fullmatch(r"[\w.-]+", text, re.ASCII) or as_ip(text)):
        raise ValueError("must be a host name alone, with no scheme or port")
    return text.lower()


def _as_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


Address = Annotated[str, AfterValidator(_valid_address)]
Ascii = Annotated[str, AfterValidator(validate_header_value)]


class Email(ReceiverConfig):
    kind = "email"
    title = "Email"
    short_form = None
    required = ("to", "sender", "host")
    deadline_seconds = 30

    to: Annotated[list[Address], BeforeValidator(_as_list)] = Field(
        [], max_length=50, title="To", description="One address, or several with commas between."
    )
    sender: Address = Field("", title="From")
    host: Annotated[str, AfterValidator(_valid_host)] = Field("", title="SMTP server")
    security: Literal["starttls", "tls", "none"] = Field("starttls", title="Security")
    port: int | None = Field(None, ge=1, le=65535, title="Port", description="587, 465 or 25 unless you say otherwise.")
    username: Ascii = Field("", title="User name")
    password: Ascii = Field("", repr=False, title="Password")

    @field_validator("username")
    @classmethod
    def _no_login_in_the_clear(cls, username: str, given: ValidationInfo) -> str:
        if username and given.data.get("security") == "none" and not is_loopback(given.data.get("host", "")):
            raise ValueError("needs starttls or tls")
        return username

    @property
    def destination(self) -> object:
        return sorted(self.to)

    @property
    def origin(self) -> object:
        return self.host, self._port, self.security

    @property
    def is_local(self) -> bool:
        """Return whether all recipients are local. An SMTP relay on loopback may still deliver elsewhere."""
        return all(to.endswith("@localhost") for to in self.to)

    @property
    def _port(self) -> int:
        return self.port or _PORTS[self.security]

    async def send(self, notices: Sequence[Notice]) -> str | None:
        message = self._compose(notices)
        session = _SmtpSession(await addresses_of(self.host, self._port), implicit_tls=self.security == "tls")
        try:
            refused = await in_thread(lambda: self._submit(session, message))
        except OSError as error:
            raise _explain(error) from None
        finally:
            session.hang_up()
        remark = ", ".join(f"recipient {self.to.index(to) + 1} got {code}" for to, (code, _) in refused.items())
        if any(code < 500 for code, _ in refused.values()):
            # Count it as a refusal, which is given up after three tries, so that one full mailbox does not block later
            # pages.
            raise DeliveryFailed(f"the others have it, but {remark}", is_refusal=True)
        return remark or None

    def _submit(self, session: "_SmtpSession", message: EmailMessage) -> dict[str, tuple[int, bytes]]:
        with closing(session):
            session.open(self.host, self._port)
            if self.security == "starttls":
                session.starttls(context=tls_context())
            if self.username:
                session.login(self.username, self.password)
            refused = session.send_message(message, self.sender, self.to)
            with suppress(OSError):  # the mail is already accepted, so an error here does not matter
                session.putcmd("quit")
            return refused

    def _compose(self, notices: Sequence[Notice]) -> EmailMessage:
        message = EmailMessage(_POLICY)
        # The email package decodes `=?...?=` in a header's value, which could bring a line break back.
        message["Subject"] = message_text.title(notices, 200).replace("=?", "= ?")
        message["From"], message["To"] = self.sender, ", ".join(self.to)
        message["Date"], message["Auto-Submitted"] = formatdate(usegmt=True), "auto-generated"
        threads = [f"<{notice.incident.key}@gpulse>" for notice in message_text.latest(notices)[:20]]
        if [notice.kind for notice in notices] == ["firing"]:
            message["Message-ID"] = threads[0]
        else:
            # Mailboxes drop a mail whose Message-ID they have seen, so a retry with more notifications in it needs a
            # new one.
            digest = hashlib.sha256(b"".join(notice.key.bytes for notice in notices)).hexdigest()
            message["Message-ID"] = f"<{digest[:32]}@gpulse>"
            message["In-Reply-To"], message["References"] = threads[0], " ".join(threads)
        message.set_content(message_text.body(notices, 60_000, most=20))
        return message


class _SmtpSession(smtplib.SMTP):
    """An SMTP client that connects only to IP addresses that were already resolved and found to be allowed.

    It still verifies the certificate against the host name.
    """

    def __init__(self, addresses: Sequence[str], *, implicit_tls: bool) -> None:
        super().__init__(local_hostname=socket.gethostname(), timeout=_STEP_SECONDS)
        self._addresses, self._implicit_tls = addresses, implicit_tls

    def open(self, host: str, port: int) -> None:
        self._host = host  # `starttls` reads it, and only the constructor sets it
        code, greeting = self.connect(host, port)
        if code != 220:
            raise smtplib.SMTPConnectError(code, greeting)

    def hang_up(self) -> None:
        """Shut the connection down from another thread, to end a session that has passed its deadline."""
        if connection := self.sock:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        failure = OSError()
        for address in self._addresses:
            try:
                plain = socket.create_connection((address, port), timeout)
            except OSError as error:
                failure = error
            else:
                return tls_context().wrap_socket(plain, server_hostname=host) if self._implicit_tls else plain
        raise failure


def _explain(error: OSError) -> DeliveryFailed:
    match error:
        case smtplib.SMTPAuthenticationError():
            return DeliveryFailed("it did not accept the user name and password")
        case smtplib.SMTPRecipientsRefused():
            return DeliveryFailed("it refused every recipient")
        case smtplib.SMTPSenderRefused(smtp_code=code):
            return DeliveryFailed(f"it refused the sender with {code}, and may want a login or TLS")
        case smtplib.SMTPResponseException(smtp_code=code):
            return DeliveryFailed(f"it answered {code}", isinstance(error, smtplib.SMTPDataError) and code >= 500)
        case smtplib.SMTPNotSupportedError():
            return DeliveryFailed("it does not offer STARTTLS" if "STARTTLS" in str(error) else "it offers no login")
        case ssl.SSLError():
            return DeliveryFailed(f"TLS failed: {(getattr(error, 'reason', None) or 'no handshake').lower()}")
        case ConnectionRefusedError():
            return DeliveryFailed("the connection was refused")
    return DeliveryFailed("the connection failed, or the server stopped answering")
