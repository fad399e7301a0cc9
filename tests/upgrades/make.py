"""`python -m tests.upgrades.make [VERSION]` adds a release's fixtures beside the earlier ones. It needs Redis."""

import argparse
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from gpulse.server.startup import open_database
from tests.upgrades.releases import FOLDER, SECRET_KEY, Release


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", type=Version, default=version("gpulse"))
    folder = FOLDER / str(parser.parse_args().version)
    if folder.exists():
        parser.error(f"{folder} is there already. Later releases are held to it as it is, so name a new version")
    for name in [name for name in os.environ if name.startswith("GPULSE_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as draft:
        os.environ.update(GPULSE_DATA_DIR=data, GPULSE_SECRET_KEY=SECRET_KEY)
        open_database()
        from tests.upgrades.writing import write

        write(Release(Path(draft)))
        shutil.copytree(draft, folder)
    print(f"Added {folder}")


if __name__ == "__main__":
    main()
