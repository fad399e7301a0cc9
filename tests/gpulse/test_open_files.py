import os
import resource
import sys

import pytest

from tests.support.services import free_port, redis_server, running, wait_for


@pytest.mark.parametrize("role", ["web", "worker"])
def test_a_role_is_not_held_to_the_usual_limit_on_open_files(role, tmp_path):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    arguments = ["--port", free_port()] if role == "web" else []
    command = ["sh", "-c", 'ulimit -Sn 256 && touch began && exec "$@"', "sh", sys.executable, "-m", "gpulse", role]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GPULSE_", "DJANGO_"))}
    env |= {"GPULSE_DATA_DIR": str(tmp_path), "GPULSE_SECRET_KEY": "k" * 50, "GPULSE_DATABASE_URL": "sqlite:///db"}
    with (
        redis_server() as url,
        running([*command, *arguments], env=env | {"GPULSE_REDIS_URL": url}, cwd=tmp_path) as one,
    ):
        wait_for((tmp_path / "began").exists, "the limit to be lowered")
        wait_for(lambda: resource.prlimit(one.pid, resource.RLIMIT_NOFILE)[0] == most, "the limit to be raised")
