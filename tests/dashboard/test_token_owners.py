"""A token never has more rights than its owner has now."""

import pytest
from django.test import Client
from typer.testing import CliRunner

from gpulse.cli.main import app
from gpulse.core.auth import users
from gpulse.core.models import Role

JSON = {"content_type": "application/json"}


def signed_in_admin(name):
    browser = Client()
    browser.force_login(users.add_user(name, Role.ADMIN, sso=True)[0])
    return browser


@pytest.fixture
def ada(db):
    return signed_in_admin("ada")


@pytest.fixture
def bob(db):
    return signed_in_admin("bob")


@pytest.fixture
def command(db, monkeypatch):
    monkeypatch.setattr("gpulse.server.startup.open_database", lambda **_: None)
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False).stdout


def holder_of(secret):
    return Client(headers={"Authorization": f"Bearer {secret.strip()}"})


def token_made_by(client, role="admin"):
    made = client.post("/api/v1/tokens", {"name": "ci", "role": role}, **JSON).json()
    script = holder_of(made["token"])
    script.token_id = made["id"]
    return script


def role_of(script):
    return script.get("/api/v1/me").json().get("role")


def change_ada(admin, **change):
    assert admin.patch("/api/v1/users/ada", change, **JSON).status_code == 200


def test_a_token_follows_its_owner_down_and_back_up_but_never_above_its_own_role(ada, bob):
    scripts = [token_made_by(ada, role) for role in ("admin", "operator", "viewer")]
    change_ada(bob, role="operator")
    assert list(map(role_of, scripts)) == ["operator", "operator", "viewer"]
    assert scripts[0].patch("/api/v1/users/ada", {"role": "admin"}, **JSON).status_code == 403
    change_ada(bob, role="admin")
    assert list(map(role_of, scripts)) == ["admin", "operator", "viewer"]


def test_a_disabled_users_token_works_only_once_they_are_enabled(ada, bob):
    script = token_made_by(ada)
    change_ada(bob, disabled=True)
    assert script.get("/api/v1/me").status_code == 401
    change_ada(bob, disabled=False)
    assert role_of(script) == "admin"


def test_a_removed_users_token_stops_and_a_new_user_of_that_name_does_not_revive_it(ada, bob):
    script = token_made_by(ada)
    assert "1 token(s) of theirs no longer work" in bob.post("/users/ada/remove", follow=True).text
    signed_in_admin("ada")
    assert script.get("/api/v1/me").status_code == 401
    assert "its owner was removed" in bob.get("/tokens").text


def test_a_token_made_by_a_token_belongs_to_the_same_user(ada, bob):
    parent = token_made_by(ada)
    grandchild = token_made_by(token_made_by(parent))
    bob.delete(f"/api/v1/tokens/{parent.token_id}")
    change_ada(bob, role="viewer")
    assert role_of(grandchild) == "viewer"


def test_an_agent_token_enrols_only_while_its_owner_is_an_admin(ada, bob):
    agent = token_made_by(ada, "agent")
    assert agent.get("/api/v1/agent-installer").status_code == 200
    change_ada(bob, role="operator")
    assert agent.get("/api/v1/agent-installer").status_code == 401
    assert agent.get("/api/v1/me").status_code == 401


@pytest.mark.parametrize("path", ["/api/v1/tokens/{}/take-over", "/tokens/{}/take-over"])
def test_an_admin_takes_over_a_token_whose_owner_was_removed_and_it_then_follows_them(ada, bob, path):
    script, cyd = token_made_by(ada), signed_in_admin("cyd")
    bob.delete("/api/v1/users/ada")
    bob.post(path.format(script.token_id))
    listed = bob.get("/api/v1/tokens").json()["items"][0]
    assert (role_of(script), listed["created_by"], listed["owner"]) == ("admin", "ada", "bob")
    cyd.patch("/api/v1/users/bob", {"role": "viewer"}, **JSON)
    assert role_of(script) == "viewer"


def test_an_admin_takes_over_a_users_tokens_while_removing_them(ada, bob):
    scripts = [token_made_by(ada), token_made_by(signed_in_admin("cyd"))]
    assert bob.delete("/api/v1/users/ada?take_over_tokens=true").status_code == 204
    bob.post("/users/cyd/remove", {"take_over_tokens": "true"})
    assert list(map(role_of, scripts)) == ["admin", "admin"]
    assert [token["owner"] for token in bob.get("/api/v1/tokens").json()["items"]] == ["bob", "bob"]


def test_nobody_keeps_their_tokens_by_taking_them_over_as_they_remove_themselves(ada, bob):
    script = token_made_by(ada)
    for client in (ada, script):
        assert client.delete("/api/v1/users/ada?take_over_tokens=true").status_code == 409
    assert role_of(ada) == "admin"


def test_a_token_made_on_the_command_line_has_no_owner_unless_it_is_given_one(ada, bob, command):
    servers = holder_of(command("token create one --role admin"))
    adas = holder_of(command("token create two --role admin --owner ada"))
    child = token_made_by(servers)
    command("user role ada viewer")
    assert list(map(role_of, [servers, child, adas])) == ["admin", "admin", "viewer"]
    assert command("token list").splitlines()[2].split()[1:5] == ["two", "admin", "viewer", "ada"]


def test_the_command_line_hands_tokens_to_another_admin(ada, bob, command):
    first, second = token_made_by(ada), token_made_by(signed_in_admin("cyd"))
    command("user remove ada --tokens-to bob")
    assert "1 token(s) of theirs no longer work" in command("user remove cyd")
    assert list(map(role_of, [first, second])) == ["admin", None]
    command(f"token transfer --id {second.token_id} bob")
    assert role_of(second) == "admin"


def test_the_command_line_makes_no_token_above_its_owners_role(ada, bob, command):
    command("user role ada operator")
    with pytest.raises(ValueError, match="ada is not an enabled admin"):
        command("token create ci --role admin --owner ada")
