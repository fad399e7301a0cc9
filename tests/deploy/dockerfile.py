"""Runs the Dockerfile's build steps as plain processes, without Docker."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from uv import find_uv_bin

from tests.support.compose import ROOT


def install_as_the_dockerfile_does(directory, target="server"):
    """Return the environment's `bin` directory. The sources are then removed, since the final image has none."""
    source, venv = directory / f"{target}-src", directory / f"{target}-opt"
    source.mkdir()
    admitted = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    env = os.environ | {"UV_PROJECT_ENVIRONMENT": str(venv), "UV_PYTHON": sys.executable, "VIRTUAL_ENV": ""}
    stage = None
    for line in re.findall(r"^(?:FROM|COPY|RUN uv) .*", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        step, *words = (word.replace("/opt/gpulse", str(venv)) for word in shlex.split(line))
        if step == "FROM":
            stage = words[-1]
        elif stage not in ("build", f"build-{target}"):
            continue
        elif step == "COPY":
            subprocess.run(["cp", "-r", *(admitted if words[0] == "." else words[:-1]), source], cwd=ROOT, check=True)
        else:
            subprocess.run([find_uv_bin(), "--quiet", *words[1:]], cwd=source, env=env, check=True)
    shutil.rmtree(source)
    return venv / "bin"
