"""`gpulse backup` and `gpulse restore`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gpulse import environment
from gpulse.common.errors import InputError

if TYPE_CHECKING:
    from gpulse.core.backup.archive import BackupHeader

_BACKUP_KEY_VARIABLE = "GPULSE_BACKUP_SECRET_KEY"


def backup(
    file: Annotated[Path, Argument(help="The file to write. An existing backup is replaced.")],
    no_key: Annotated[bool, Option("--no-key", help="Leave the secret key out, and keep it yourself.")] = False,
) -> None:
    """Write everything in the database to one file. The server can keep running."""
    from gpulse.core.backup import archive
    from gpulse.server.startup import load_django, missing_database

    if file.name in ("", "-"):
        raise InputError("give the name of a file to write")
    with _as_input_error():
        if file.exists() and not (file.is_file() and (not file.stat().st_size or archive.is_backup(file))):
            raise InputError(f"{file} exists and is not a gpulse backup; choose another name")
        load_django()
        from gpulse.common.sizes import describe_size
        from gpulse.core.backup.dump import back_up

        if path := missing_database():
            raise InputError(f"there is no {path}; set GPULSE_DATA_DIR or GPULSE_DATABASE_URL as the server has them")
        rows = back_up(file, None if no_key else environment.secret_key())
        print(f"Wrote {rows:,} rows to {file} ({describe_size(file.stat().st_size)}).")
    if no_key:
        print("The backup does not contain the secret key, which you will need to restore it.")
    else:
        print("The backup holds the secret key, and so every credential: protect it like a password.")


def restore(
    file: Annotated[Path, Argument(help="A file from `gpulse backup`, of SQLite or PostgreSQL.")],
    replace: Annotated[bool, Option("--replace", help="Discard whatever the database holds now.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only check that the file is intact.")] = False,
    key_lost: Annotated[bool, Option("--key-lost", help="Restore a --no-key backup without its key.")] = False,
) -> None:
    """Load a backup into the configured database. A restore that fails changes nothing."""
    from gpulse.core.backup import archive
    from gpulse.server.startup import set_up_django

    header = archive.verify(file)
    description = f"the backup of {header.taken_at:%Y-%m-%d %H:%M:%S} UTC, from gpulse {header.release}"
    if dry_run:
        print(f"{file} is intact. It is {description}, {'with' if header.secret_key else 'without'} the secret key.")
        return
    with _as_input_error():
        set_up_django(generate_key=True)
        from gpulse.server.restore import restore_file

        old_key = _find_secret_key(header)
        if old_key is None and not key_lost:
            raise InputError(
                f"this backup's secret key is not in it: set {_BACKUP_KEY_VARIABLE} to that key, or add --key-lost"
            )
        restored = restore_file(file, header, old_key, replace=replace)
    print(f"Restored {restored.rows:,} rows from {description}.")
    if restored.closed_incidents:
        print(f"Closed {restored.closed_incidents} incident(s) open in the backup. Problems that persist will reopen.")
    if old_key is None:
        print("Its credentials cannot be read. Run `gpulse forget-secrets --yes` next.")


def _find_secret_key(header: "BackupHeader") -> str | None:
    """Return the first available secret key that decrypts the backup's credentials."""
    from gpulse.core.secrets import can_decrypt

    keys = filter(None, [header.secret_key, environment.text(_BACKUP_KEY_VARIABLE), environment.secret_key()])
    return next((key for key in keys if header.key_check is None or can_decrypt(key, header.key_check)), None)


@contextmanager
def _as_input_error() -> Iterator[None]:
    """Turn database and file errors into one-line messages."""
    from django.db import Error

    try:
        yield
    except Error as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot use the database, and nothing was changed: {reason}") from None
    except OSError as error:
        raise InputError(f"cannot use {error.filename}: {error.strerror}") from None
