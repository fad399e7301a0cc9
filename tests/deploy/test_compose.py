import os
import signal
import subprocess
from urllib.parse import urlsplit

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.compose import Project, check_health
from tests.support.services import require_program, running, wait_for

PATH = {"PATH": os.environ["PATH"]}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    assert project.make_env().returncode == 0
    return project


def start_redis(service, cleanup):
    require_program("redis-server", package="redis-server")
    process = cleanup(running(service["command"], env=PATH | service["environment"], stdout=subprocess.DEVNULL))
    wait_for(lambda: check_health(service, PATH).returncode == 0, "Redis to be healthy")
    return process


def client_of(service, variable):
    return redis.Redis.from_url(service["environment"][variable], retry=Retry(NoBackoff(), 0))


def test_there_is_no_default_password_and_the_refusal_says_what_to_run(tmp_path):
    project = Project(tmp_path)
    project.env_file.touch()
    refused = project.config()
    assert (refused.returncode, "run deploy/make-env first" in refused.stderr) == (1, True)


def test_secrets_are_random_private_and_never_written_over(project):
    before = project.env_file.read_text()
    secrets = {line.partition("=")[2] for line in before.splitlines() if line and not line.startswith("#")}
    assert [len(secret) for secret in secrets] == [64] * 4
    assert project.env_file.stat().st_mode & 0o777 == 0o600
    assert (project.make_env().returncode, project.env_file.read_text()) == (2, before)


def test_nothing_is_published_beyond_loopback_and_no_broker_is_handed_out_until_asked(project):
    services = project.services()
    published = {(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])}
    assert published == {("web", "127.0.0.1"), ("redis", "127.0.0.1")}
    assert services["web"]["environment"]["GPULSE_AGENT_BROKER_URL"] == ""
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["agent"]
    assert set(services["agent"]["environment"]) == {"GPULSE_TOKEN", "GPULSE_AGENT_BROKER_URL"}

    project.set(BROKER_ADDRESS="192.0.2.7", GPULSE_RAW_RETENTION="3d")
    services = project.services()
    broker, (port,) = urlsplit(services["web"]["environment"]["GPULSE_AGENT_BROKER_URL"]), services["redis"]["ports"]
    assert (broker.username, broker.hostname, str(broker.port)) == ("gpulse-agent", "192.0.2.7", port["published"])
    assert (port["host_ip"], services["worker"]["environment"]["GPULSE_RAW_RETENTION"]) == ("192.0.2.7", "3d")


def test_redis_lets_agents_only_write_refuses_when_full_and_keeps_reports_through_a_kill(project, cleanup):
    project.set(REDIS_MAXMEMORY="4mb")
    services = project.services_on_loopback()
    process = start_redis(services["redis"], cleanup)
    agent = cleanup(client_of(services["agent"], "GPULSE_AGENT_BROKER_URL"))
    for command in ("LRANGE gpulse.reports 0 -1", "DEL gpulse.reports", "LPUSH gpulse.work x", "FLUSHALL"):
        with pytest.raises(redis.exceptions.NoPermissionError):
            agent.execute_command(*command.split())
    assert check_health(services["redis"] | {"environment": {}}, PATH).returncode == 1

    with pytest.raises(redis.exceptions.OutOfMemoryError):
        for _ in range(1000):
            taken = agent.lpush("gpulse.reports", "x" * 50_000)
    assert check_health(services["redis"], PATH).returncode == 0

    process.send_signal(signal.SIGKILL)
    process.wait()
    assert check_health(services["redis"], PATH).returncode == 1
    start_redis(services["redis"], cleanup)
    assert cleanup(client_of(services["worker"], "GPULSE_REDIS_URL")).llen("gpulse.reports") == taken


def test_a_redis_password_that_would_break_its_url_is_refused_by_name(project):
    project.set(REDIS_PASSWORD="p@ss/word #1")
    service = project.services_on_loopback()["redis"]
    refused = subprocess.run(service["command"], env=PATH | service["environment"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n"), "REDIS_PASSWORD" in refused.stderr) == (2, 1, True)
