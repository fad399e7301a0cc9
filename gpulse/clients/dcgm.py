"""Scrapes a dcgm-exporter, and parses its metrics page into GPUs and their readings."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from gpulse.clients.http import Client, Fault, RequestFailed, one_line
from gpulse.clients.limits import LimitExceeded
from gpulse.clients.metrics import Sample, samples_named

DEADLINE_SECONDS = 5
_MAX_GPUS = 64
_MAX_INSTANCES = 64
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


# With MIG, these fields describe one instance. Every other field describes the whole GPU, and is repeated for each
# instance.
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
    trouble: ScrapeProblem | None  # None if gpulse's own network failed, in which case the exporter may be fine
    detail: str


@dataclass(frozen=True)
class ExporterMigInstance:
    profile: str | None
    figures: DcgmValues


@dataclass(frozen=True)
class ExporterClaim:
    """A pod or Slurm job that the exporter says is using a GPU."""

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
    gpus: list[ExporterGpu]


async def scrape(url: str) -> ExporterPage:
    """Fetch and parse the exporter's `/metrics`. Raises ScrapeFailed."""
    try:
        async with Client() as client:
            response = await client.request("GET", f"{url}/metrics", DEADLINE_SECONDS)
    except RequestFailed as failure:
        raise ScrapeFailed(
            None if failure.fault == Fault.OFFLINE else ScrapeProblem.UNREACHABLE, failure.detail
        ) from None
    if not response.ok:
        problem = ScrapeProblem.UNREACHABLE if response.status >= 500 else ScrapeProblem.WRONG_PAGE
        hint = {401: ", and gpulse sends an exporter no credentials"}.get(response.status, "")
        if 300 <= response.status < 400:
            hint = ", and redirects are not followed"
        raise ScrapeFailed(problem, f"/metrics returned {response.status}{hint}")
    try:
        return read_page(response.text)
    except LimitExceeded as error:
        raise ScrapeFailed(ScrapeProblem.WRONG_PAGE, str(error)) from None


def read_page(text: str) -> ExporterPage:
    """Parse one machine's metrics page. Raises ScrapeFailed or LimitExceeded."""
    if text.count("\nDCGM_") > MAX_SERIES:
        raise ScrapeFailed(
            ScrapeProblem.WRONG_PAGE, f"the page has over {MAX_SERIES:,} DCGM series: is it one machine's?"
        )
    by_uuid: dict[str, list[Sample]] = defaultdict(list)
    # Parse one metric at a time, so that a page that repeats each GPU for many pods stays within the series limit.
    for figure in DcgmField:
        for sample in samples_named(text, [figure.value]):
            if _UUID.fullmatch(uuid := sample.labels.get("UUID", "")):
                by_uuid[uuid].append(sample)
    if not by_uuid:
        _require_exporter_page(text)
    samples = [sample for group in by_uuid.values() for sample in group]
    by_host = {(sample.labels.get("hostname"), sample.labels.get("Hostname")): sample for sample in samples}
    hostnames = {_label([sample], "hostname", "Hostname") for sample in by_host.values()} - {None}
    if len(hostnames) > 1 or len(by_uuid) > _MAX_GPUS:
        raise ScrapeFailed(ScrapeProblem.SEVERAL_MACHINES, "the page holds the GPUs of several machines")
    gpus = [_gpu(uuid, group) for uuid, group in by_uuid.items()]
    gpus.sort(key=lambda gpu: (gpu.index is None, gpu.index or 0))
    return ExporterPage(next(iter(hostnames), None), _label(samples, "DCGM_FI_DRIVER_VERSION"), gpus)


def _require_exporter_page(text: str) -> None:
    """Raise ScrapeFailed unless a page that lists no GPU is still a valid dcgm-exporter page."""
    if not text.strip():
        raise ScrapeFailed(
            ScrapeProblem.WRONG_PAGE, "the page is empty, as an exporter's is while it starts or sees no GPU"
        )
    if _SERIES.search(text):
        raise ScrapeFailed(ScrapeProblem.WRONG_PAGE, "the page has none of the usual DCGM series with a GPU's UUID")
    if not _HEADING.search(text):
        raise ScrapeFailed(ScrapeProblem.WRONG_PAGE, "the page is not dcgm-exporter's: it has no DCGM series")


def _gpu(uuid: str, samples: list[Sample]) -> ExporterGpu:
    gpu_samples, instance_samples = [], defaultdict(list)
    for sample in samples:
        instance = _number(sample.labels.get("GPU_I_ID"))
        if instance is not None:
            instance_samples[instance].append(sample)
        if instance is None or sample.name not in _PER_INSTANCE_FIELDS:
            gpu_samples.append(sample)
    instances = {
        number: ExporterMigInstance(
            _label(instance_samples[number], "GPU_I_PROFILE"), _values(instance_samples[number])
        )
        for number in sorted(instance_samples)[:_MAX_INSTANCES]
    }
    index, name, pci_bus_id = (_label(samples, label) for label in ("gpu", "modelName", "pci_bus_id"))
    return ExporterGpu(uuid, _number(index), name, pci_bus_id, _values(gpu_samples), instances, _claims(samples))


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
    """Return one value for each DCGM field.

    The exporter repeats a shared GPU's series for each pod that uses the GPU. The series with no pod label is used if
    there is one, and otherwise the largest value. Values are never summed.
    """
    readings = [sample for sample in samples if 0 <= sample.value <= _MAX_READING]
    readings.sort(key=lambda sample: (not sample.labels.get("pod"), sample.value))
    return {DcgmField(sample.name): sample.value for sample in readings}


def _label(samples: Iterable[Sample], *names: str) -> str | None:
    values = (sample.labels.get(name) for sample in samples for name in names)
    return next((one_line(value) for value in values if value and not value.startswith(_BLANK_LABEL)), None)


def _number(text: str | None) -> int | None:
    return int(text) if text and _SMALL_NUMBER.fullmatch(text) else None
