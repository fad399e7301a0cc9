"""What release 0.1.0.dev0 stored stops leaking, and its tokens get their owners, once gpulse is upgraded."""

import gzip
import json
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.support.installation import Installation
from tests.support.services import postgres_server
from tests.upgrades.releases import FOLDER, SECRET_KEY, Release

HEALTH = "/ready?code=hunter2:x"
BEFORE, THEN, AFTER = (f"2020-01-0{day} 00:00:00" for day in (1, 2, 3))
# Name, maker, and how the audit log says that the maker came in, if it still says.
TOKENS = [
    ("by-admin", "ada", "password"),
    ("by-demoted", "bob", None),
    ("by-removed", "gone", "sso"),
    ("by-namesake", "late", None),
    ("by-shell", "root at the command line", None),
    ("revoked", "bob", "password"),
    ("by-revoked", "revoked", "token"),
    ("by-token", "by-revoked", None),
    ("by-shells-token", "by-shell", "token"),
    ("ada", "bob", None),
    ("by-token-named-like-a-user", "ada", "token"),
    ("unclear", "ada", None),
]


def insert(database, table, **row):
    sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return database.execute(sql, list(row.values())).lastrowid


def add_tokens(database):
    blank = dict.fromkeys(("password", "first_name", "last_name", "email"), "") | {"is_active": True}
    for name, is_admin, joined in (("ada", True, BEFORE), ("bob", False, BEFORE), ("late", True, AFTER)):
        flags = {"is_superuser": is_admin, "is_staff": is_admin}
        insert(database, "auth_user", username=name, date_joined=joined, **flags, **blank)
    for name, maker, via in TOKENS:
        row = {"name": name, "role": "admin", "digest": name, "may_replace_nodes": False}
        pk = insert(database, "core_token", created_at=THEN, created_by=maker, **row)
        if via:
            entry = {"action": "POST /api/v1/tokens", "detail": f"{name} (token {pk}, admin)", "outcome": "done"}
            insert(database, "core_auditentry", at=THEN, actor=maker, via=via, address="", times=1, **entry)
    database.execute("DELETE FROM core_token WHERE name = 'revoked'")


def add_query(database):
    settings = {"url": "http://gpu-1:8000", "health_path": HEALTH, "metrics_url": "/metrics?hunter2"}
    detail = f"{HEALTH} answered 503"
    reason = f"{HEALTH}: no answer within 5 s"
    database.execute("UPDATE endpoints_endpoint SET settings = ? WHERE id = 1", [json.dumps(settings)])
    database.execute("UPDATE endpoints_endpoint SET state_reason = ?", [reason])
    database.execute("UPDATE endpoints_replica SET observation_json = ?", [json.dumps({"detail": detail})])
    database.execute(
        "UPDATE alerts_incident SET summary = ?, evidence = ?", [f"chat is down: {detail}", f'["{reason}"]']
    )
    database.execute("UPDATE alerts_moment SET text = ?, details = ?", [detail, f'["{reason}"]'])
    database.execute("UPDATE alerts_notification SET payload = json_set(payload, '$.summary', ?)", [detail])


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """An installation of that release with such rows, after a start with the wrong key and one with the right key."""
    folder = tmp_path_factory.mktemp("upgraded")
    path = folder / "data" / "gpulse.sqlite3"
    path.parent.mkdir()
    path.write_bytes(gzip.decompress(Release(FOLDER / "0.1.0.dev0").database.read_bytes()))
    with closing(sqlite3.connect(path)) as database, database:
        add_tokens(database)
        add_query(database)
    with Installation(folder, [sys.executable, "-P", "-m", "gpulse"]) as gpulse:
        assert gpulse.call("backup", "old.gz", env={"GPULSE_SECRET_KEY": SECRET_KEY}).returncode == 0
        assert "secret key" in gpulse.call("export", env={"GPULSE_SECRET_KEY": "the wrong key"}).stderr
        gpulse.env["GPULSE_SECRET_KEY"] = SECRET_KEY
        gpulse.exported, gpulse.database = gpulse.call("export").stdout, path
        yield gpulse


def test_a_stored_query_is_in_no_export_and_no_row(upgraded):
    assert "/ready?hidden-health-query" in upgraded.exported and "hunter2" not in upgraded.exported
    with closing(sqlite3.connect(upgraded.database)) as database:
        assert [line[:80] for line in database.iterdump() if "hunter2" in line] == []
        summaries = set(database.execute("SELECT summary FROM alerts_incident"))
    assert summaries == {("chat is down: /ready answered 503",)}


def test_a_stored_query_is_kept_with_the_other_secrets(upgraded, settings):
    from endpoints.credentials import Credentials

    settings.SECRET_KEY = SECRET_KEY
    with closing(sqlite3.connect(upgraded.database)) as database:
        (sealed,) = database.execute("SELECT encrypted_credentials FROM endpoints_endpoint WHERE id = 1").fetchone()
    credentials = Credentials.unseal(sealed)
    assert credentials.queries == {"health_path": "code=hunter2:x", "metrics_url": "hunter2"}
    assert credentials.api_key


def test_an_old_backup_restored_into_postgresql_under_a_new_key_holds_no_query(upgraded, cleanup):
    env = {"GPULSE_SECRET_KEY": "another key", "GPULSE_DATABASE_URL": cleanup(postgres_server())}
    for command in (("restore", "old.gz"), ("backup", "new.gz")):
        result = upgraded.call(*command, env=env)
        assert result.returncode == 0, result.stderr
    rows = gzip.decompress((upgraded.folder / "new.gz").read_bytes()).decode()
    assert ("/ready?hidden-health-query" in rows, "hunter2" in rows) == (True, False)


def test_a_stored_token_follows_whoever_made_it_and_is_refused_if_that_is_unclear(upgraded):
    rows = [line.split() for line in upgraded.call("token", "list").stdout.splitlines()]
    acts_as_and_owner = {row[1]: tuple(row[3:5]) for row in rows if row[1].startswith(("by-", "unclear"))}
    assert acts_as_and_owner == {
        "by-admin": ("admin", "ada"),
        "by-demoted": ("viewer", "bob"),
        "by-removed": ("refused", "-"),
        "by-namesake": ("refused", "-"),
        "by-shell": ("admin", "-"),
        "by-revoked": ("viewer", "bob"),
        "by-token": ("viewer", "bob"),
        "by-shells-token": ("admin", "-"),
        "by-token-named-like-a-user": ("viewer", "bob"),
        "unclear": ("refused", "-"),
    }
