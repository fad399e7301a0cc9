"""Encrypts stored credentials with a key derived from GPULSE_SECRET_KEY."""

import base64
import hmac
from functools import cache

from cryptography.fernet import Fernet, InvalidToken
from django.apps import apps
from django.conf import settings
from django.db import connection
from django.db.models import Model, QuerySet

from gpulse.common.errors import InputError
from gpulse.core.models import Setting

KEY_CHECK = "key-check"


@cache
def _cipher(secret_key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hmac.digest(secret_key.encode(), b"gpulse stored credentials", "sha256")))


def encrypt(text: str) -> str:
    return _cipher(settings.SECRET_KEY).encrypt(text.encode()).decode() if text else ""


def decrypt(stored: str) -> str:
    return _cipher(settings.SECRET_KEY).decrypt(stored).decode() if stored else ""


def check_secret_key() -> None:
    """Raise InputError if the secret key is not the database's, before credentials are written with the wrong key."""
    check, _ = Setting.objects.get_or_create(name=KEY_CHECK, defaults={"value": encrypt(KEY_CHECK)})
    try:
        decrypt(check.value)
    except InvalidToken:
        raise InputError(
            "the secret key is not the one this database was set up with: set GPULSE_SECRET_KEY to that key,"
            " or run `gpulse forget-secrets` if it is lost"
        ) from None


def adopt_secret_key() -> None:
    """Store a known text encrypted with the current secret key, so that a later start can detect another key."""
    Setting.objects.update_or_create(name=KEY_CHECK, defaults={"value": encrypt(KEY_CHECK)})


def stored_key_check() -> str | None:
    """Return the encrypted text that identifies the database's key, or None if it has never had a key."""
    if Setting._meta.db_table not in connection.introspection.table_names():
        return None
    return Setting.objects.filter(name=KEY_CHECK).values_list("value", flat=True).first()


def can_decrypt(secret_key: str, stored: str) -> bool:
    try:
        _cipher(secret_key).decrypt(stored)
    except InvalidToken:
        return False
    return True


def re_encrypt(old_key: str) -> None:
    """Re-encrypt every stored credential from `old_key` to the current key.

    Credentials are found by column name, so whatever `encrypt` returns must be stored in an `encrypted_*` column.
    """
    if old_key == settings.SECRET_KEY:
        return
    for model in apps.get_models():
        rows: QuerySet[Model] = QuerySet(model)
        for name in [field.name for field in model._meta.concrete_fields if field.name.startswith("encrypted_")]:
            for pk, stored in list(rows.values_list("pk", name)):
                if stored and can_decrypt(old_key, stored):
                    rows.filter(pk=pk).update(**{name: encrypt(_cipher(old_key).decrypt(stored).decode())})
    adopt_secret_key()
