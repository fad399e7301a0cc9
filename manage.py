#!/usr/bin/env python
"""Django's own commands, for developers: `.venv/bin/python manage.py makemigrations`."""

import sys

from django.core.management import execute_from_command_line

from gpulse.server.startup import set_up_django

if __name__ == "__main__":
    set_up_django(generate_key=True)
    execute_from_command_line(sys.argv)
