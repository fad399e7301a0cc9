"""`python -m tests.upgrades.make [VERSION]` adds a release's fixtures. It needs Redis and PostgreSQL."""

import argparse
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from packaging.version import Version

from gpulse.common.version import gpulse_version
from gpulse.server.startup import open_database
from tests.support.services import postgres_server
from tests.upgrades.releases import FOLDER, SECRET_KEY, Release


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", type=Version, default=gpulse_version())
    folder = FOLDER / str(parser.parse_args().version)
    if folder.exists():
        parser.error(f"{folder} is there already. Later releases are held to it as it is, so name a new version")
    for name in [name for name in os.environ if name.startswith("GPULSE_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as draft, postgres_server() as url:
        release = Release(Path(draft))
        # Django's settings are read once, so each database needs a process of its own.
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            pool.submit(_write, release, "").result()
            pool.submit(_write, release.on_postgresql, url).result()
        shutil.copytree(draft, folder)
    print(f"Added {folder}")


def _write(release, database_url):
    release.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as data:
        os.environ.update(GPULSE_DATA_DIR=data, GPULSE_SECRET_KEY=SECRET_KEY, GPULSE_DATABASE_URL=database_url)
        open_database()
        from tests.upgrades.writing import write

        write(release)


if __name__ == "__main__":
    main()
