"""Reads each dcgm-exporter that is due, on the outbound loop, and hands its page to ingest as a report."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from clients.dcgm import DEADLINE_SECONDS, ExporterPage, ScrapeFailed, Trouble, scrape
from clients.limits import PastLimit
from core import background, vitals
from endpoints.spec import Timing
from fleet.exporter_reports import last_xids, report_of
from fleet.exporters import LONGEST_INTERVAL, is_node_name
from fleet.ingest import heartbeat_name, ingest_scraped
from fleet.models import Node, Transport

_LEASE = timedelta(seconds=3 * DEADLINE_SECONDS)
_EARLY = timedelta(milliseconds=500)  # ticks come once a second


@dataclass(frozen=True)
class ScrapeJob:
    node_id: int
    url: str
    interval: timedelta
    claimed_at: datetime
    lease_until: datetime


def dispatch_scrapes() -> None:
    for job in claim_scrapes(timezone.now()):
        background.submit(run_scrape(job))


def claim_scrapes(now: datetime) -> list[ScrapeJob]:
    rows = Node.objects.exclude(exporter_url="").values_list("pk", "exporter_url", "exporter_interval", "scrape_due_at")
    if not rows:
        return []
    vitals.beat(heartbeat_name(Transport.DCGM), now)
    jobs, usual, until = [], min(Timing.load().interval, LONGEST_INTERVAL), now + _LEASE
    for pk, url, interval, due_at in rows:
        is_due = due_at is not None and due_at <= now + _EARLY
        if is_due and Node.objects.filter(pk=pk, scrape_due_at=due_at).update(scrape_due_at=until):
            jobs.append(ScrapeJob(pk, url, interval or usual, now, until))
    return jobs


def make_scrapes_due(now: datetime) -> None:
    Node.objects.exclude(exporter_url="").update(scrape_due_at=now)


async def run_scrape(job: ScrapeJob) -> None:
    result: ExporterPage | ScrapeFailed
    try:
        result = await scrape(job.url)
    except ScrapeFailed as failure:
        result = failure
    except PastLimit as error:
        result = ScrapeFailed(Trouble.WRONG_PAGE, str(error))
    await background.in_database(record_scrape, job, result, timezone.now())


@transaction.atomic
def record_scrape(job: ScrapeJob, result: ExporterPage | ScrapeFailed, at: datetime) -> None:
    node = Node.objects.select_for_update().filter(pk=job.node_id, scrape_due_at=job.lease_until).first()
    if node is None:  # removed, changed, taken over or claimed again while its page was read
        return
    if isinstance(result, ExporterPage) and _is_another_machine(node, result):
        result = ScrapeFailed(Trouble.SEVERAL_MACHINES, f"another machine answered, {result.hostname}, with other GPUs")
    if isinstance(result, ScrapeFailed):
        node.scrape_trouble, node.scrape_detail = result.trouble or "", result.detail
    else:
        _take_name(node, result.hostname or "")
        ingest_scraped(node, report_of(node, result, job.interval, at), at)
        node.scrape_trouble = node.scrape_detail = ""
        node.last_xids = last_xids(result)
    node.interval, node.scrape_due_at = job.interval, job.claimed_at + job.interval
    node.save(
        update_fields=[
            "name",
            "awaits_name",
            "interval",
            "scrape_due_at",
            "scrape_trouble",
            "scrape_detail",
            "last_xids",
        ]
    )


def _is_another_machine(node: Node, page: ExporterPage) -> bool:
    """Behind a balancer, each machine's turn would read as the loss of the last one's cards.

    The name alone does not tell: in Kubernetes it is often the exporter's pod's, and changes with it.
    """
    known = {gpu.uuid for gpu in node.listed_gpus}
    if not (node.report and known and page.cards):
        return False
    return page.hostname != node.report.host.hostname and known.isdisjoint(card.uuid for card in page.cards)


def _take_name(node: Node, hostname: str) -> None:
    if node.awaits_name and is_node_name(hostname) and not Node.objects.filter(name=hostname).exists():
        node.name, node.awaits_name = hostname, False
