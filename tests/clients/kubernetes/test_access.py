import base64
import json
import ssl
import sys
from datetime import UTC, datetime, timedelta

import pytest

from gpulse.clients.platforms.base import PlatformError
from gpulse.clients.platforms.kubernetes import access, plugins
from tests.support.kubernetes import FakeCluster, read, self_signed

PODS = {"selector": "app=chat"}
PLUGIN = """
import json, os, pathlib
runs = pathlib.Path(os.environ["RUNS"])
runs.write_text(runs.read_text() + "x" if runs.exists() else "x")
assert json.loads(os.environ["KUBERNETES_EXEC_INFO"])["kind"] == "ExecCredential"
print(json.dumps({"status": {"token": "issued-" + runs.read_text()}}))
"""


@pytest.fixture
def secure(tmp_path, cleanup):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*self_signed(tmp_path, "ca"))
    cluster = cleanup(FakeCluster(tls=tls))
    cluster.tls = tls
    return cluster


@pytest.fixture
def in_a_pod(secure, tmp_path, monkeypatch):
    monkeypatch.setattr(access, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(secure.port))
    (tmp_path / "token").write_text("first\n")


@pytest.fixture
def kubeconfig(secure, tmp_path):
    def write(user, cluster=None, **settings):
        config = {
            "current-context": "ours",
            "contexts": [{"name": name, "context": {"cluster": "c", "user": name}} for name in ("other", "ours")],
            "clusters": [
                {"name": "c", "cluster": {"server": secure.url} | (cluster or {"certificate-authority": "ca.crt"})}
            ],
            "users": [{"name": "other", "user": {"token": "others"}}, {"name": "ours", "user": user}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        return PODS | {"kubeconfig": str(tmp_path / "config"), **settings}

    return write


def token_sent(cluster):
    return cluster.requests[-1].headers.get("Authorization", "").removeprefix("Bearer ")


def python(script, **fields):
    return {"exec": {"command": sys.executable, "args": ["-Sc", script], **fields}}


def test_in_a_pod_the_token_is_read_again_at_every_reading(secure, in_a_pod, tmp_path):
    read(PODS)
    assert token_sent(secure) == "first"
    (tmp_path / "token").write_text("second")
    read(PODS)
    assert token_sent(secure) == "second"


def test_the_pods_own_token_never_goes_to_an_api_url(secure, in_a_pod, cluster, tmp_path):
    cluster.read()
    secure.read(ca=(tmp_path / "ca.crt").read_text())
    assert token_sent(cluster) == token_sent(secure) == ""


def test_outside_a_pod_it_says_what_to_give(in_a_pod, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(PlatformError, match="give a kubeconfig, or api_url"):
        read(PODS)


def test_an_api_url_is_trusted_only_with_its_ca(secure, tmp_path):
    with pytest.raises(PlatformError, match="TLS failed"):
        secure.read(secret="mine")
    secure.read(secret="mine", ca=(tmp_path / "ca.crt").read_text())
    assert token_sent(secure) == "mine"


def test_a_kubeconfig_gives_a_token_a_token_file_or_another_context(secure, kubeconfig, tmp_path):
    (tmp_path / "saved").write_text("from-file\n")
    for user, context, token in [
        ({"token": "inline"}, None, "inline"),
        ({"tokenFile": "saved"}, None, "from-file"),
        ({}, "other", "others"),
    ]:
        read(kubeconfig(user, context=context))
        assert token_sent(secure) == token


def test_a_client_certificate_is_shown_from_files_or_inline(secure, kubeconfig, tmp_path):
    certificate, key = self_signed(tmp_path, "me")
    secure.tls.load_verify_locations(certificate)
    secure.tls.verify_mode = ssl.CERT_REQUIRED
    files = {"client-certificate": certificate, "client-key": key}
    read(kubeconfig({name: path.name for name, path in files.items()}))
    read(kubeconfig({f"{name}-data": base64.b64encode(path.read_bytes()).decode() for name, path in files.items()}))
    with pytest.raises(PlatformError, match="cannot be reached"):
        read(kubeconfig({}))


def test_a_plugin_runs_again_only_when_its_token_is_old_or_refused(secure, kubeconfig, tmp_path):
    settings = kubeconfig(python(PLUGIN, env=[{"name": "RUNS", "value": str(tmp_path / "runs")}]))
    began = datetime.now(UTC)

    def token_at(minute):
        read(settings, now=began + timedelta(minutes=minute))
        return token_sent(secure)

    assert [token_at(0), token_at(5), token_at(11)] == ["issued-x", "issued-x", "issued-xx"]
    secure.answers["pods"] = (401, {})
    with pytest.raises(PlatformError, match="refuses the kubeconfig's user"):
        token_at(12)
    secure.answers.clear()
    assert token_at(12) == "issued-xxx"


def test_a_plugin_that_hangs_is_ended(kubeconfig, monkeypatch):
    monkeypatch.setattr(plugins, "DEADLINE_SECONDS", 0.2)
    with pytest.raises(PlatformError, match="did not finish"):
        read(kubeconfig(python("import time; time.sleep(600)")))


@pytest.mark.parametrize(
    ("user", "more", "reason"),
    [
        ({}, {"context": "nowhere"}, 'no context named "nowhere"'),
        ({}, {"cluster": {"insecure-skip-tls-verify": True}}, "always checks certificates"),
        ({}, {"cluster": {"certificate-authority": "absent"}}, "certificate-authority cannot be read"),
        ({"auth-provider": {"name": "oidc"}}, {}, "auth-provider, which is not supported"),
        ({"client-certificate": "ca.crt"}, {}, "not a pair"),
        ({"client-key-data": "hush"}, {}, "not PEM text"),
        ({"token": "hush\nhush"}, {}, "one line"),
        ({"exec": {"command": "./absent"}}, {}, "install it"),
        (python("raise SystemExit('session expired')"), {}, "status 1: session expired"),
        (python("print('hush')"), {}, "printed no credential"),
    ],
)
def test_a_kubeconfig_that_cannot_be_used_says_why(secure, kubeconfig, user, more, reason):
    with pytest.raises(PlatformError, match=reason) as error:
        read(kubeconfig(user, **more))
    assert "hush" not in str(error.value) and not secure.requests


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_kubeconfig_of_hundreds_of_clusters_is_read_however_it_was_saved(secure, kubeconfig, tmp_path, encoding):
    settings, path = kubeconfig({"token": "mine"}), tmp_path / "config"
    config = json.loads(path.read_text())
    config["users"] += [{"name": f"u{n}", "user": {"client-key-data": "k" * 5000}} for n in range(300)]
    path.write_text(json.dumps(config, indent=1).replace(": ", ":\u00a0"), encoding, newline="\r\n")
    read(settings)
    assert token_sent(secure) == "mine"


def test_an_empty_token_file_is_named_and_nothing_is_sent(secure, kubeconfig, tmp_path):
    (tmp_path / "token").write_text("\n")
    with pytest.raises(PlatformError, match="the kubeconfig's tokenFile is empty"):
        read(kubeconfig({"tokenFile": "token"}))
    assert secure.requests == []
