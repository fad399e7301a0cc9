"""A simulated day of a healthy fleet of 100 nodes, and then an outage. Prints the figures of docs/performance.md.

Run it as `.venv/bin/python -m tools.perf.quiet_day [SEED]`. It uses a database of its own.
"""

import os
import sys
import time
from collections import Counter
from importlib import import_module

import django
from django.core.management import call_command

SPELLS, FINE_STEP_SECONDS = 4, 10


def main(seed: int) -> int:
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    call_command("migrate", verbosity=0)
    scenario, kubernetes = import_module("tests.support.quiet_day"), import_module("tests.support.kubernetes")
    rig, began = scenario.WatchfulRig(), time.process_time()
    with kubernetes.FakeCluster(rig) as cluster:
        day = scenario.Day(rig, cluster, seed, FINE_STEP_SECONDS)
        for spell in range(SPELLS):
            day.calm(3600 * ((spell + 0.5) * 24 / SPELLS - day.hours))
            day.busy_spell()
            print(f"{day.hours:4.1f} h, pages: {[page.payload['summary'] for page in day.pages]}", flush=True)
        day.calm(3600 * (24 - day.hours) + scenario.CALM_STEP / 2)
        false_pages = len(day.pages)
        print(f"{day.hours:.1f} simulated hours in {day.passes} passes, with {dict(day.happened)}")
        print(f"Pages: {false_pages}. Recorded: {dict(Counter(rig.ever()))}")
        day.outage()
        day.calm(1800)
    for page in day.pages:
        print(f"{page.created_at - day.began} {page.kind} {page.payload['rule']}: {page.payload['summary']}")
    print(f"{time.process_time() - began:.0f} CPU-seconds")
    return int(false_pages > 0 or [page.kind for page in day.pages] != ["firing", "resolved"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1))
