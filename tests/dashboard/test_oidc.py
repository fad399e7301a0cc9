"""OpenID Connect sign-in, against a provider on loopback."""

import base64
import json
import time
from dataclasses import replace

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.test import Client
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey

from gpulse import environment
from gpulse.common.errors import InputError
from gpulse.common.sso_settings import SsoSettings
from gpulse.core.auth import sso, users
from gpulse.core.auth.principals import issue_token, role_of
from gpulse.core.middleware.proxies import TRUSTED_HEADERS
from gpulse.core.models import AuditEntry, Role
from tests.support.oidc_provider import OidcProvider
from tests.support.receivers import certificate_for_loopback
from tests.support.services import free_port

pytestmark = pytest.mark.filterwarnings("ignore::authlib.deprecate.AuthlibDeprecationWarning")  # from the mock

DISCOVERY = "/.well-known/openid-configuration"
SECRET = "a client secret, with +/% and enough length"
VARIABLES = {
    "GPULSE_PUBLIC_URL": "https://gpulse.example.test",
    "GPULSE_OIDC_CLIENT_ID": "gpulse",
    "GPULSE_OIDC_CLIENT_SECRET": SECRET,
    "GPULSE_OIDC_GROUP_ROLES": "gpu-admins=admin,on-call=operator",
}


@pytest.fixture(scope="module")
def running_provider():
    provider = OidcProvider()
    yield provider
    provider.close()


@pytest.fixture
def provider(running_provider, db, settings, monkeypatch):
    for name, value in (VARIABLES | {"GPULSE_OIDC_ISSUER": running_provider.url + "/"}).items():
        monkeypatch.setenv(name, value)
    settings.PUBLIC_URL, settings.OIDC = environment.public_url(), environment.oidc()
    running_provider.responses, running_provider.edits = {}, {}
    running_provider.set_user("u1", preferred_username="ada", groups=["on-call", "gpu-admins"])
    return running_provider


def sign_in(provider, browser, subject="u1", return_path="/nodes?page=2"):
    response = browser.get("/login/oidc", {"next": return_path})
    return browser.get(provider.authorize(response.url, sub=subject)) if response.status_code == 302 else response


def me(browser):
    body = browser.get("/api/v1/me").json()
    return body.get("name"), body.get("role")


def test_a_user_gets_the_highest_role_of_their_groups_and_returns_to_their_page(provider, client):
    assert sign_in(provider, client).url == "/nodes?page=2"
    assert me(client) == ("ada", "admin")
    assert client.session.get_expiry_age() == pytest.approx(12 * 3600, abs=60)
    entry = AuditEntry.objects.get(action="sign in")
    assert (entry.actor, entry.via, entry.detail) == ("ada", "sso", f"role admin, subject u1 at {provider.url}")
    assert ">OpenID Connect</td>" in client.get("/users").text


@pytest.mark.parametrize("path", ["//elsewhere.test", "https://elsewhere.test", "/\\elsewhere.test", "/a\nb", "users"])
def test_a_return_path_stays_on_this_site(provider, client, path):
    assert sign_in(provider, client, return_path=path).url == "/"


def test_groups_are_read_at_each_sign_in_and_limit_sessions_and_tokens(provider, client):
    sign_in(provider, client)
    secret = issue_token("ci", Role.ADMIN, by="ada", owner=User.objects.get())[1]
    script = Client(headers={"Authorization": f"Bearer {secret}"})
    provider.set_user("u1", preferred_username="renamed", groups="on-call")
    sign_in(provider, Client())
    assert (me(client), me(script)) == (("ada", "operator"), ("ci", "operator"))
    provider.set_user("u1", groups=["sales"])
    refusal = sign_in(provider, Client())
    assert refusal.status_code == 403 and "ada is in no group that has a role" in refusal.text
    assert me(client) == me(script) == (None, None)
    assert AuditEntry.objects.first().outcome == "refused"
    provider.set_user("u1", groups=["gpu-admins"])
    sign_in(provider, client)
    assert me(script) == ("ci", "admin")


def test_someone_in_no_group_gets_no_account_unless_there_is_a_default_role(provider, client, settings):
    provider.set_user("u2", email="bo@example.test")
    assert "the provider sent no groups claim" in sign_in(provider, client, "u2").text
    assert not User.objects.exists()
    settings.OIDC = replace(settings.OIDC, default_role="viewer")
    sign_in(provider, client, "u2")
    assert me(client) == ("bo@example.test", "viewer")


def test_without_group_roles_an_admins_choice_stays_and_a_disabled_user_is_refused(provider, client, settings):
    settings.OIDC = replace(settings.OIDC, default_role="viewer", group_roles={})
    sign_in(provider, client)
    users.change_user(User.objects.get(), role=Role.OPERATOR)
    sign_in(provider, client)
    assert me(client) == ("ada", "operator")
    users.change_user(User.objects.get(), disabled=True)
    assert "ada is disabled" in sign_in(provider, client).text


@pytest.mark.parametrize("name", ["Admin", "local", "proxied", "ada"])
def test_choosing_a_name_gives_no_other_account(provider, client, name):
    users.add_user("local", Role.ADMIN)
    users.add_user("proxied", Role.ADMIN, sso=True)
    sign_in(provider, Client())
    provider.set_user("u2", preferred_username=name, email=name, groups=["on-call"])
    sign_in(provider, client, "u2")
    assert me(client)[0].startswith(f"{name}-") and me(client)[1] == "operator"
    assert [role_of(user) for user in User.objects.order_by("pk")] == ["admin", "admin", "admin", "operator"]


def test_a_proxys_header_does_not_reach_an_oidc_account(provider, client, settings):
    sign_in(provider, client)
    settings.SSO = SsoSettings("x-user")
    with pytest.raises(PermissionDenied, match="signs in by OpenID Connect"):
        sso.user_named_in({TRUSTED_HEADERS: {"x-user": ["ada"]}, "client": ("127.0.0.1", 1)})


def test_a_callback_works_once_and_only_in_the_browser_that_began_it(provider, client):
    first, second = (provider.authorize(client.get("/login/oidc").url, sub="u1") for _ in range(2))
    assert Client().get(first).status_code == 400
    assert [client.get(url).status_code for url in (first, second, first)] == [302, 302, 400]


def resign(provider, key, algorithm="ES256", **changed):
    """Make the provider send its ID token with these claims changed, or left out if None, and signed with `key`."""

    def edit(tokens):
        claims = json.loads(base64.urlsafe_b64decode(tokens["id_token"].split(".")[1] + "==")) | changed
        claims = {name: value for name, value in claims.items() if value is not None}
        return tokens | {"id_token": jwt.encode({"alg": algorithm, "kid": "k"}, claims, key)}

    provider.edits["/oauth2/token"] = edit
    provider.responses["/jwks"] = {"keys": [KEY.as_dict(private=False)]}


KEY = ECKey.generate_key(parameters={"kid": "k"})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"nonce": "another"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"aud": "another"}, "aud"),
        ({"iss": "https://elsewhere.test"}, "iss"),
        ({"exp": int(time.time()) - 600}, "check the clocks"),
        ({"sub": "x" * 256}, "subject"),
        ({"sub": "u2", "groups": None}, "another user"),
        ({"groups": 7}, "not a list"),
        ({"key": ECKey.generate_key()}, "signature"),
        ({"key": OctKey.import_key(SECRET), "algorithm": "HS256"}, "not valid"),
    ],
)
def test_a_wrong_id_token_is_refused(provider, client, change, reason):
    resign(provider, **{"key": KEY} | change)
    assert reason in sign_in(provider, client).context["sso_refusal"]
    assert not User.objects.exists()


def test_groups_may_be_nested_and_only_in_userinfo(provider, client, settings):
    settings.OIDC = replace(settings.OIDC, groups_claim="realm_access.roles")
    provider.set_user("u1", preferred_username="Ada Lovelace", realm_access={"roles": ["on-call"]})
    resign(provider, KEY, realm_access=None)
    sign_in(provider, client)
    assert me(client) == ("Ada-Lovelace", "operator")


@pytest.mark.parametrize(
    ("path", "response", "reason"),
    [
        (DISCOVERY, ("", 503), "discovery document returned HTTP 503"),
        (DISCOVERY, "<html>", "returned no JSON object"),
        (DISCOVERY, {"issuer": "https://elsewhere.test"}, "issuer is https://elsewhere.test, but GPULSE_OIDC_ISSUER"),
        ("/oauth2/token", ({"error": "invalid_client", "error_description": SECRET}, 401), "check GPULSE_OIDC_CLIENT"),
        ("/oauth2/token", {"access_token": "a"}, "no ID token"),
        ("/oauth2/token", {"id_token": "a.b"}, "ID token"),
        ("/jwks", {"keys": 1}, "malformed"),
        ("/userinfo", ("", 500), "UserInfo endpoint returned HTTP 500"),
    ],
)
def test_a_failing_provider_is_shown_with_its_reason_and_changes_nothing(provider, client, path, response, reason):
    sign_in(provider, client)
    provider.set_user("u1")
    provider.responses[path] = response
    page = sign_in(provider, Client())
    assert reason in page.context["sso_refusal"] and SECRET not in page.text
    assert me(client) == ("ada", "admin")


def test_a_private_ca_is_trusted_once_it_is_given(provider, client, settings, tmp_path):
    settings.OIDC = replace(settings.OIDC, issuer=provider.listen(certificate_for_loopback(tmp_path)[0]))
    assert "for a private CA, set GPULSE_OIDC_CA_FILE" in sign_in(provider, client).text
    settings.OIDC = replace(settings.OIDC, ca_file=str(tmp_path / "certificate.pem"))
    sign_in(provider, client)
    assert me(client) == ("ada", "admin")
    provider.edits[DISCOVERY] = lambda document: document | {"token_endpoint": f"{provider.url}/oauth2/token"}
    assert "token_endpoint does not start with https://" in sign_in(provider, client).text


def test_a_provider_that_is_down_or_a_missing_ca_is_named(provider, client, settings):
    settings.OIDC = replace(settings.OIDC, issuer=f"http://127.0.0.1:{free_port()}")
    assert "the connection was refused" in sign_in(provider, client).text
    settings.OIDC = replace(settings.OIDC, ca_file="/no/ca.pem")
    assert "GPULSE_OIDC_CA_FILE /no/ca.pem: no such file" in sign_in(provider, client).text


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("GPULSE_OIDC_ISSUER", "http://login.example.test", "must start with https://"),
        ("GPULSE_OIDC_ISSUER", "", "needs GPULSE_OIDC_ISSUER"),
        ("GPULSE_OIDC_CLIENT_ID", "", "needs GPULSE_OIDC_CLIENT_ID"),
        ("GPULSE_PUBLIC_URL", "", "needs GPULSE_PUBLIC_URL"),
        ("GPULSE_OIDC_GROUP_ROLES", "", "nobody would get a role"),
        ("GPULSE_OIDC_GROUP_ROLES", "ops=root", "must look like"),
    ],
)
def test_a_bad_setting_is_named(provider, monkeypatch, name, value, error):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=error):
        environment.oidc()
