"""Reads a dcgm-exporter's page: which cards it lists, and the figures that it has for each."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from prometheus_client.samples import Sample

from gpulse.clients.http import Client, Fault, RequestFailed, one_line
from gpulse.clients.limits import LimitExceeded
from gpulse.clients.metrics import samples_named

DEADLINE_SECONDS = 5
_MAX_GPUS = _MAX_INSTANCES = 64
MAX_SERIES = 30_000
# DCGM writes "no value" as 0x7ffffff0 and up, as 2^47 and up, or in a label as <<<NULL>>> and the like.
_MAX_READING = 1e9
_BLANK_LABEL = "<<<"
_UUID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,99}")
_SMALL_NUMBER = re.compile(r"[0-9]{1,3}")
_HEADING = re.compile(r"^# (HELP|TYPE) DCGM_", re.MULTILINE)
_SERIES = re.compile(r"^DCGM_", re.MULTILINE)


class DcgmField(StrEnum):
    TOTAL_MIB = "DCGM_FI_DEV_FB_TOTAL"
    FREE_MIB = "DCGM_FI_DEV_FB_FREE"
    USED_MIB = "DCGM_FI_DEV_FB_USED"
    RESERVED_MIB = "DCGM_FI_DEV_FB_RESERVED"
    UTILIZATION_PERCENT = "DCGM_FI_DEV_GPU_UTIL"
    MEMORY_BUS_PERCENT = "DCGM_FI_DEV_MEM_COPY_UTIL"
    ENGINE_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
    TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
    POWER = "DCGM_FI_DEV_POWER_USAGE"
    POWER_LIMIT = "DCGM_FI_DEV_POWER_MGMT_LIMIT"
    SM_CLOCK = "DCGM_FI_DEV_SM_CLOCK"
    MEMORY_CLOCK = "DCGM_FI_DEV_MEM_CLOCK"
    PCIE_REPLAYS = "DCGM_FI_DEV_PCIE_REPLAY_COUNTER"
    ECC_CORRECTED = "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL"
    ECC_UNCORRECTED = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"
    ECC_CORRECTED_LIFETIME = "DCGM_FI_DEV_ECC_SBE_AGG_TOTAL"
    ECC_UNCORRECTED_LIFETIME = "DCGM_FI_DEV_ECC_DBE_AGG_TOTAL"
    ROWS_CORRECTABLE = "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS"
    ROWS_UNCORRECTABLE = "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS"
    REMAP_FAILED = "DCGM_FI_DEV_ROW_REMAP_FAILURE"
    LAST_XID = "DCGM_FI_DEV_XID_ERRORS"


# On a MIG card these describe one instance. Every other figure is the card's, repeated for each instance.
_PER_INSTANCE_FIELDS = {
    DcgmField.TOTAL_MIB,
    DcgmField.FREE_MIB,
    DcgmField.USED_MIB,
    DcgmField.RESERVED_MIB,
    DcgmField.UTILIZATION_PERCENT,
    DcgmField.MEMORY_BUS_PERCENT,
    DcgmField.ENGINE_ACTIVE,
}

DcgmValues = dict[DcgmField, float]


class ScrapeProblem(StrEnum):
    UNREACHABLE = "exporter-unreachable"
    WRONG_PAGE = "not-an-exporter"
    SEVERAL_MACHINES = "several-machines"


@dataclass
class ScrapeFailed(Exception):
    trouble: ScrapeProblem | None  # None where our own network failed, which says nothing of the exporter
    detail: str


@dataclass(frozen=True)
class ExporterMigInstance:
    profile: str | None
    figures: DcgmValues


@dataclass(frozen=True)
class ExporterClaim:
    """A pod or a job that the exporter ties to a card."""

    scheduler: str
    holder: str
    instance: int | None


@dataclass(frozen=True)
class ExporterGpu:
    uuid: str
    index: int | None
    name: str | None
    pci_bus_id: str | None
    figures: DcgmValues
    instances: dict[int, ExporterMigInstance] = field(default_factory=dict)  # by MIG's GPU instance id
    claims: list[ExporterClaim] = field(default_factory=list)


@dataclass(frozen=True)
class ExporterPage:
    hostname: str | None
    driver_version: str | None
    cards: list[ExporterGpu]


async def scrape(url: str) -> ExporterPage:
    """Raises ScrapeFailed."""
    try:
        async with Client() as client:
            answer = await client.request("GET", f"{url}/metrics", DEADLINE_SECONDS)
    except RequestFailed as failure:
        raise ScrapeFailed(
            None if failure.fault == Fault.OFFLINE else ScrapeProblem.UNREACHABLE, failure.detail
        ) from None
    if not answer.ok:
        trouble = ScrapeProblem.UNREACHABLE if answer.status >= 500 else ScrapeProblem.WRONG_PAGE
        remark = {401: ", and gpulse sends an exporter no credentials"}.get(answer.status, "")
        if 300 <= answer.status < 400:
            remark = ", and redirects are not followed"
        raise ScrapeFailed(trouble, f"/metrics answered {answer.status}{remark}")
    try:
        return read_page(answer.text)
    except LimitExceeded as error:
        raise ScrapeFailed(ScrapeProblem.WRONG_PAGE, str(error)) from None


def read_page(text: str) -> ExporterPage:
    if text.count("\nDCGM_") > MAX_SERIES:
        raise ScrapeFailed(
            ScrapeProblem.WRONG_PAGE, f"the page has over {MAX_SERIES:,} DCGM series: is it one machine's?"
        )
    by_uuid: dict[str, list[Sample]] = defaultdict(list)
    # A name at a time, so that a page which repeats each card for many pods stays within the limit on lines.
    for figure in DcgmField:
        for sample in samples_named(text, [figure.value]):
            if _UUID.fullmatch(uuid := sample.labels.get("UUID", "")):
                by_uuid[uuid].append(sample)
    if not by_uuid:
        _require_exporter_page(text)
    samples = [sample for group in by_uuid.values() for sample in group]
    hostnames = {_label([sample], "hostname", "Hostname") for sample in samples} - {None}
    if len(hostnames) > 1 or len(by_uuid) > _MAX_GPUS:
        raise ScrapeFailed(ScrapeProblem.SEVERAL_MACHINES, "the page holds the GPUs of several machines")
    cards = [_gpu(uuid, group) for uuid, group in by_uuid.items()]
    cards.sort(key=lambda card: (card.index is None, card.index or 0))
    return ExporterPage(next(iter(hostnames), None), _label(samples, "DCGM_FI_DRIVER_VERSION"), cards)


def _require_exporter_page(text: str) -> None:
    if not text.strip():
        raise ScrapeFailed(
            ScrapeProblem.WRONG_PAGE, "the page is empty, as an exporter's is while it starts or sees no GPU"
        )
    if _SERIES.search(text):
        raise ScrapeFailed(ScrapeProblem.WRONG_PAGE, "the page has none of the usual DCGM series with a GPU's UUID")
    if not _HEADING.search(text):
        raise ScrapeFailed(ScrapeProblem.WRONG_PAGE, "the page is not dcgm-exporter's: it has no DCGM series")


def _gpu(uuid: str, samples: list[Sample]) -> ExporterGpu:
    own, sliced = [], defaultdict(list)
    for sample in samples:
        instance = _number(sample.labels.get("GPU_I_ID"))
        if instance is not None:
            sliced[instance].append(sample)
        if instance is None or sample.name not in _PER_INSTANCE_FIELDS:
            own.append(sample)
    instances = {
        number: ExporterMigInstance(_label(sliced[number], "GPU_I_PROFILE"), _values(sliced[number]))
        for number in sorted(sliced)[:_MAX_INSTANCES]
    }
    index, name, address = (_label(samples, label) for label in ("gpu", "modelName", "pci_bus_id"))
    return ExporterGpu(uuid, _number(index), name, address, _values(own), instances, _claims(samples))


def _claims(samples: Iterable[Sample]) -> list[ExporterClaim]:
    claims = []
    for sample in samples:
        instance = _number(sample.labels.get("GPU_I_ID"))
        if pod := _label([sample], "pod", "pod_name"):
            namespace = _label([sample], "namespace", "pod_namespace")
            claims.append(ExporterClaim("kubernetes", f"{namespace}/{pod}" if namespace else pod, instance))
        if job := _label([sample], "hpc_job"):
            claims.append(ExporterClaim("slurm", job, instance))
    return list(dict.fromkeys(claims))


def _values(samples: Iterable[Sample]) -> DcgmValues:
    """A card shared by pods is listed once for each. The series with no pod wins, or else the largest; never a sum."""
    readings = [sample for sample in samples if 0 <= sample.value <= _MAX_READING]
    readings.sort(key=lambda sample: (not sample.labels.get("pod"), sample.value))
    return {DcgmField(sample.name): sample.value for sample in readings}


def _label(samples: Iterable[Sample], *names: str) -> str | None:
    values = (sample.labels.get(name) for sample in samples for name in names)
    return next((one_line(value) for value in values if value and not value.startswith(_BLANK_LABEL)), None)


def _number(text: str | None) -> int | None:
    return int(text) if text and _SMALL_NUMBER.fullmatch(text) else None
