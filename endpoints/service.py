"""Creates and updates endpoints. The form, the API and fleet.yaml all save through this module."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from django.db import transaction
from django.utils import timezone
from pydantic import ValidationError

from endpoints.credentials import Credentials
from endpoints.discovery.sync import name_stem
from endpoints.discovery.unwatched import discoveries
from endpoints.edits import EndpointEdit, edited_rows, write_rows
from endpoints.models import Endpoint
from endpoints.snapshot_loader import load_snapshot
from endpoints.spec import EndpointSpec
from gpulse.clients.addresses import host_and_port
from gpulse.clients.platforms.settings import ClusterSettings
from gpulse.clients.query_masking import PLACEHOLDERS, query_of
from gpulse.common.errors import InputError, describe_validation_error


class SaveResult(StrEnum):
    CREATED = "created"
    UPDATED = "updated"
    KEY_DROPPED = "updated, and its keys dropped because it has a new URL or CA:"
    UNCHANGED = "unchanged"
    REMOVED = "removed"


def create_endpoint(spec: EndpointSpec) -> Endpoint:
    """Add an endpoint. If a rule has discovered one of that name, this one takes its place and its history."""
    if discovered := Endpoint.with_retired.filter(name=spec.name).exclude(discovery_key="").first():
        update_endpoint(discovered, spec)
        return Endpoint.objects.get(pk=discovered.pk)
    _, edit = plan_edit(spec, None, from_file=False)
    assert edit is not None
    rows = edited_rows(edit, None, [], timezone.now())
    with transaction.atomic():
        write_rows([rows])
    return rows.endpoint


@transaction.atomic
def update_endpoint(endpoint: Endpoint, spec: EndpointSpec) -> SaveResult:
    # Load the row again, since a platform poll or another edit may have been stored meanwhile.
    if (stored := Endpoint.with_retired.select_for_update().filter(pk=endpoint.pk).first()) is None:
        raise InputError(f"the endpoint {endpoint.name} has just been removed")
    result, edit = plan_edit(spec, stored, from_file=False)
    if edit:
        write_rows([edited_rows(edit, stored, list(stored.replicas.select_for_update()), timezone.now())])
    return result


def plan_edit(
    spec: EndpointSpec, stored: Endpoint | None, *, from_file: bool
) -> tuple[SaveResult, EndpointEdit | None]:
    """Return what saving `spec` over the stored endpoint would do, and what to store. This makes no query."""
    if stored and not stored.discovery_key and _is_stored(spec, stored):
        return SaveResult.UNCHANGED, None
    credentials = credentials_for(spec, stored, from_file=from_file)
    settings = _settings(spec, credentials)
    try:
        # Validate the stored form now, since one row that cannot be read would stop all evaluation.
        read_back = EndpointSpec.model_validate({"name": spec.name, **settings})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{spec.name} cannot be stored: {'.'.join(map(str, problem['loc']))} {describe_validation_error(problem)}"
        ) from None
    edit = EndpointEdit(read_back, settings, credentials.seal())
    if stored is None or stored.retired_at:
        return SaveResult.CREATED, edit
    return SaveResult.KEY_DROPPED if drops_secrets(spec, stored) else SaveResult.UPDATED, edit


def _is_stored(spec: EndpointSpec, stored: Endpoint) -> bool:
    """Return whether the endpoint already has these settings, and every secret that they give."""
    credentials = stored.credentials
    is_same = (stored.name, stored.settings) == (spec.name, _settings(spec, credentials))
    return is_same and credentials.overridden_by(spec) == credentials


def credentials_for(spec: EndpointSpec, stored: Endpoint | None, *, from_file: bool = False) -> Credentials:
    """Return the credentials that `spec` may use. Only a local fleet file may name a file on the server."""
    earlier = stored.spec.kubernetes if stored else None
    refuse_server_files([spec, spec.platform], spec.kubernetes, earlier, from_file=from_file)
    if stored is None or not stored.encrypted_credentials:
        return Credentials().overridden_by(spec)
    return stored.credentials.carried_over(stored.spec, spec).overridden_by(spec)


def refuse_server_files(
    parts: Sequence[object], cluster: ClusterSettings | None, earlier: ClusterSettings | None, *, from_file: bool
) -> None:
    """Raise InputError if settings that do not come from a local fleet file would use a file on the server."""
    if any(getattr(part, "ca_file", None) for part in parts):
        raise InputError(
            "ca_file is taken only from a fleet file, by `gpulse apply`; give the certificate itself as ca"
        )
    if not from_file and _kubeconfig(cluster) not in (None, _kubeconfig(earlier)):
        raise InputError(
            "a kubeconfig is taken only from a fleet file, by `gpulse apply` on the server. With --server the file is"
            " not sent, since it may run programs: give api_url, token and ca_file (ca in the API) instead, or the"
            " stored path and context, as `gpulse export` prints them"
        )
    if not from_file and _in_cluster_ca(cluster) not in (None, _in_cluster_ca(earlier)):
        raise InputError(
            "a ca for the cluster that gpulse runs in is taken only from a fleet file, by `gpulse apply` on the server;"
            " leave it out, or give api_url and token with it"
        )


def drops_secrets(spec: EndpointSpec, stored: Endpoint) -> bool:
    """Return whether `spec` relies on a stored secret that may not be sent to its new destinations."""
    if not stored.encrypted_credentials:
        return False
    credentials = stored.credentials
    return credentials.carried_over(stored.spec, spec).overridden_by(spec) != credentials.overridden_by(spec)


def encrypt_stored_queries() -> None:
    """Move the queries that release 0.1.0.dev0 kept in endpoints' settings into their encrypted credentials.

    A migration cannot do this, since migrations run before the secret key is known to be the right one.
    """
    for pk, settings in list(Endpoint.objects.values_list("pk", "settings")):
        if any(query_of(settings.get(name)) not in ("", placeholder) for name, placeholder in PLACEHOLDERS.items()):
            endpoint = Endpoint.objects.get(pk=pk)
            credentials = endpoint.credentials.overridden_by(endpoint.spec)
            Endpoint.objects.filter(pk=pk).update(
                settings=_settings(endpoint.spec, credentials), encrypted_credentials=credentials.seal()
            )


def _kubeconfig(cluster: ClusterSettings | None) -> tuple[str, str | None] | None:
    return (cluster.kubeconfig, cluster.context) if cluster and cluster.kubeconfig else None


def _in_cluster_ca(cluster: ClusterSettings | None) -> str | None:
    """Return the CA set for the cluster that gpulse itself runs in, if any.

    That CA decides which API server is trusted with the token of gpulse's own service account.
    """
    return cluster.ca if cluster and not cluster.api_url else None


def watch_url(url: str) -> Endpoint:
    """Return the endpoint that already has this URL, or create one that is named after it."""
    spec = EndpointSpec(name="new", url=url)
    assert spec.url is not None
    if existing := next((endpoint for endpoint in Endpoint.objects.all() if endpoint.spec.url == spec.url), None):
        return existing
    host, port = host_and_port(spec.url)
    return create_endpoint(spec.model_copy(update={"name": free_name(f"{host}-{port}")}))


def watch_discovery(engine_id: int) -> Endpoint | None:
    """Add a discovered engine as an endpoint. Return None if it has stopped, is watched, or cannot be reached."""
    found = next(
        (
            discovery
            for discovery in discoveries(load_snapshot(timezone.now()))
            if discovery.engine.pk == engine_id and discovery.url
        ),
        None,
    )
    if found is None:
        return None
    return create_endpoint(EndpointSpec(name=free_name(found.name), url=found.url, node=found.engine.node.name))


def free_name(preferred: str) -> str:
    """Return an unused endpoint name that is as close as possible to the preferred one."""
    stem = name_stem(preferred)
    taken = set(Endpoint.with_retired.filter(name__startswith=stem).values_list("name", flat=True))
    candidates = [stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2))]
    return next(name for name in candidates if name not in taken)


def _settings(spec: EndpointSpec, credentials: Credentials) -> dict[str, object]:
    """Return the settings to store: the spec without its name, its secrets and its default values."""
    secrets: dict[str, Any] = {"name": True, "api_key": True, "headers": True}
    if spec.platform_name and spec.platform:
        secrets[spec.platform_name] = {spec.platform.secret_field}
    return credentials.hide_queries(spec).model_dump(mode="json", exclude=secrets, exclude_defaults=True)
