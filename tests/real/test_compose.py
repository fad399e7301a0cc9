"""The Dockerfile's install and the compose file's commands and checks, as plain processes. No container is built."""

import json
import os
import re
import signal
import time
from functools import partial
from pathlib import Path

import psycopg
import pytest

from tests.deploy.dockerfile import install_as_the_dockerfile_does
from tests.support.browser import signed_in_page
from tests.support.compose import Project, check_health
from tests.support.installation import Installation
from tests.support.nvml import FakeNvml
from tests.support.services import postgres_server, running, wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def set_up_as_the_postgres_image_does(url, variables):
    with psycopg.connect(url, autocommit=True) as database:
        password = psycopg.sql.Literal(variables["POSTGRES_PASSWORD"]).as_string()
        database.execute(f"ALTER USER {variables['POSTGRES_USER']} PASSWORD {password}")
        database.execute(f"CREATE DATABASE {variables['POSTGRES_DB']}")
        Path(database.execute("SHOW hba_file").fetchone()[0]).write_text("host all all all scram-sha-256\n")
        database.execute("SELECT pg_reload_conf()")
        return database.info.port


def test_the_services_come_up_take_an_agents_reports_and_fail_their_checks_when_they_should(tmp_path, cleanup):
    programs, project = install_as_the_dockerfile_does(tmp_path), Project(tmp_path / "clone")
    project.make_env()
    project.set(POSTGRES_PASSWORD="p@ss/w:rd #%?$x")
    services = project.services_on_loopback()
    gpulse = cleanup(Installation(tmp_path, [programs / "gpulse"]))
    gpulse.url = f"http://127.0.0.1:{project.ports[8470]}"
    gpulse.env["PATH"] = f"{programs}:{os.environ['PATH']}"
    gpulse.env.pop("PYTHONDONTWRITEBYTECODE", None)
    postgres_port = set_up_as_the_postgres_image_does(
        gpulse.enter_context(postgres_server()), services["postgres"]["environment"]
    )
    services = json.loads(re.sub(r'(?<=[:"])5432(?=[/"])', str(postgres_port), json.dumps(services)))
    for name, service in services.items():
        service["environment"]["GPULSE_DATA_DIR"] = str(tmp_path / name)

    def is_as_wanted(name, is_healthy):
        time.sleep(2)  # each check starts a Python
        return check_health(services[name], gpulse.env).returncode == (0 if is_healthy else 1)

    def wait_until(is_healthy, *names):
        for name in names:
            wait_for(partial(is_as_wanted, name, is_healthy), f"the check of {name}", 120)

    def start(name, **variables):
        return gpulse.start(*services[name]["command"], env=services[name]["environment"] | variables)

    redis = gpulse.enter_context(
        running(services["redis"]["command"], env=os.environ | services["redis"]["environment"])
    )
    wait_until(True, "postgres", "redis")
    web, worker, _ = (start(name) for name in ("web", "worker", "beat"))
    wait_until(True, "web", "worker", "beat")

    def token(role):
        return gpulse.call("token", "create", role, "--role", role, env=services["web"]["environment"]).stdout.strip()

    gpulse._token = token("viewer")
    agent_token = token("agent")
    gpulse.command = [install_as_the_dockerfile_does(tmp_path, "agent") / "gpulse"]
    agent = start("agent", GPULSE_TOKEN=agent_token, **FakeNvml(tmp_path / "nvml").env)
    node = gpulse.wait_for_item("nodes", transport="celery")
    with signed_in_page(gpulse) as page:
        page.get_by_text(node["name"]).first.wait_for()
    agent.terminate()

    worker.send_signal(signal.SIGSTOP)
    wait_until(False, "worker")
    assert check_health(services["beat"], gpulse.env).returncode == 0
    worker.send_signal(signal.SIGCONT)
    wait_until(True, "worker")
    redis.terminate()
    web.send_signal(signal.SIGSTOP)
    wait_until(False, "redis", "web", "beat", "worker")
