"""`gpulse apply`: applies a fleet.yaml to the local database, or through a server's API."""

import os
import sys
import traceback
from pathlib import Path

from pydantic import ValidationError

from gpulse.cli.remote import api_error, call_api
from gpulse.common.errors import InputError
from gpulse.protocol.apply_result import AppliedOut, ApplyOut

_DRIFT = 1
_ERROR = 2
_KEYS_DROPPED = "updated, and its keys dropped because it has a new URL or CA:"


def run(
    path: Path, server: str | None, *, dry_run: bool, prune: bool, fail_on_drift: bool, alert_on_error: bool = False
) -> int:
    """Apply the file, print its changes, and return the exit status."""
    if fail_on_drift and not dry_run:
        raise InputError("--fail-on-drift needs --dry-run")
    if alert_on_error and (dry_run or server is not None):
        raise InputError("--alert-on-error takes neither --dry-run nor --server")
    try:
        if server is None:
            from gpulse.server.startup import open_database

            open_database()
            try:
                changes = apply_file(path, dry_run=dry_run, prune=prune)
            except Exception as error:
                if alert_on_error and _alert(error):
                    return 0
                raise
        else:
            changes = _apply_remote(path, server, dry_run=dry_run, prune=prune)
    except (InputError, ModuleNotFoundError):
        raise
    except Exception:  # Python would exit 1, which a pipeline would take for drift
        traceback.print_exc()
        return _ERROR
    print("\n".join(describe(changes) or ["The file lists nothing."]))
    if dry_run:
        print("This was a dry run: nothing was changed.")
    return _DRIFT if fail_on_drift and any(change.is_change for change in changes) else 0


def apply_file(path: Path, *, dry_run: bool = False, prune: bool = False) -> list[AppliedOut]:
    """Apply a fleet.yaml to the open database, and record that in the audit log."""
    from gpulse.alerts.apply_failure import clear_apply_error
    from gpulse.core.audit import log
    from gpulse.fleetfile.apply import apply_fleet
    from gpulse.fleetfile.fleet_file import read_fleet_file

    with log.command(f"apply {path.name}", "dry run" if dry_run else "", only_if_changed=True) as entry:
        changes = [item.out() for item in apply_fleet(read_fleet_file(path, os.environ), dry_run=dry_run, prune=prune)]
        entry.detail = ", ".join(f"{_verb(change)} {change.what}" for change in changes if change.is_change)
    if not dry_run:
        clear_apply_error()
    return changes


def _alert(error: Exception) -> bool:
    """Store the error for `apply-failed`. Return False in a new install, which watches nothing and can tell nobody."""
    from endpoints.models import DiscoveryRule, Endpoint
    from fleet.models import Node
    from gpulse.alerts.apply_failure import store_apply_error
    from gpulse.alerts.models import Receiver

    if not any(model.objects.exists() for model in (Receiver, DiscoveryRule, Endpoint, Node)):
        return False
    if isinstance(error, InputError):
        reason = str(error)
    else:  # its text may quote a secret
        traceback.print_exception(error)
        reason = f"an unexpected {type(error).__name__}, whose traceback is in the log of `gpulse apply`"
    store_apply_error(reason)
    print(f"Nothing was applied, and the server will open an incident: {reason}", file=sys.stderr)
    return True


def _apply_remote(path: Path, server: str, *, dry_run: bool, prune: bool) -> list[AppliedOut]:
    from gpulse.fleetfile.upload import prepare_upload

    upload = prepare_upload(path, os.environ)
    route = f"fleet.yaml?dry_run={dry_run}&prune={prune}".lower()
    response = call_api(server, "POST", route, upload.body, needs="an admin's")
    if response.status != 200:
        error = api_error(response)
        is_about_file = response.status in (400, 422) and "detail" in response.json_object()
        raise upload.error_in_file(str(error)) if is_about_file else error
    try:
        return ApplyOut.model_validate_json(response.body).changes
    except ValidationError:
        raise api_error(response) from None


def describe(changes: list[AppliedOut]) -> list[str]:
    """Return a line for each item, followed by a line for each of its fields that a dry run found different."""
    lines = []
    for change in changes:
        lines.append(f"{_verb(change):<9} {change.what}")
        for field in change.fields:
            sign = "+" if field.old is None else "-" if field.new is None else "~"
            lines.append(f"  {sign} {field.name}: {' -> '.join(filter(None, [field.old, field.new]))}")
        lines += [f"  warning: {warning}" for warning in change.warnings]
    return lines


def _verb(change: AppliedOut) -> str:
    return _KEYS_DROPPED if change.keys_dropped else change.change
