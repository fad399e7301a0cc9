"""Sets Django up with the tests' settings and a temporary database."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator

import dj_database_url
import django
from django.conf import settings
from django.core.management import call_command
from django.db import connections

from tests.support.services import postgres_server


@contextlib.contextmanager
def loaded(*, migrate: bool, on_postgres: bool) -> Iterator[None]:
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, settings.DATA_DIR, ignore_errors=True)
        if on_postgres:
            settings.DATABASES["default"] = dict(dj_database_url.parse(stack.enter_context(postgres_server())))
        django.setup()
        logging.root.setLevel(logging.ERROR)  # nearly every input is bad here, so hide the warnings about it
        stack.callback(connections.close_all)
        if migrate:
            call_command("migrate", verbosity=0, skip_checks=True)
        yield
