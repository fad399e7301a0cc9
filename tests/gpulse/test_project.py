import subprocess
import sys

from django.core.management import call_command


def test_the_migrations_match_the_models(db):
    call_command("makemigrations", "--check", "--dry-run", verbosity=0)


def test_an_agent_loads_neither_django_nor_celery():
    script = (
        "import sys, gpulse.cli.main, gpulse.agent.run; print(sorted({'django', 'celery', 'httpx'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
