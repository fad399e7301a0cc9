"""Applies and exports the `discover` section of a fleet file."""

from collections.abc import Iterator

from endpoints.discovery.service import remove_rule, save_rule
from endpoints.discovery.spec import rule_names
from endpoints.models import DiscoveryRule
from endpoints.service import SaveResult
from gpulse.alerts.name_lists import join_names
from gpulse.common.errors import InputError
from gpulse.fleetfile.fleet_file import FleetFile


def apply_rules(file: FleetFile, *, prune: bool) -> Iterator[tuple[str, SaveResult, tuple[str, ...]]]:
    """Save the file's rules, and yield each one's name with what was done to it, and any warnings."""
    stored = {rule.name: rule for rule in DiscoveryRule.objects.all()}
    for index, (spec, name) in enumerate(zip(file.fleet.discover, rule_names(file.fleet.discover), strict=True)):
        named = spec.model_copy(update={"name": name})
        try:
            yield name, save_rule(named, stored.pop(name, None), from_file=file.path is not None)[0], ()
        except InputError as error:
            raise file.error_at(("discover", index), error) from None
    for name, rule in stored.items() if prune else ():
        found = list(rule.endpoints.values_list("name", flat=True))
        remove_rule(rule)
        warning = f"Without it, the endpoints that it found are not watched: {join_names(found)}."
        yield name, SaveResult.REMOVED, (warning,) if found else ()


def rule_needs(rule: DiscoveryRule) -> Iterator[str]:
    """Yield the secrets and files that the export omits, and that a fresh install would need."""
    credentials, spec = rule.credentials, rule.spec
    if spec.prometheus:
        yield from (f"prometheus.{name}" for name in spec.prometheus.with_secret(credentials.platform).secret_names)
    elif credentials.platform:
        yield f"{spec.kind}.{getattr(spec.source, 'secret_field', '')}"
    if spec.kubernetes and spec.kubernetes.kubeconfig:
        yield f"the file {spec.kubernetes.kubeconfig}"
    if credentials.api_key:
        yield "settings.api_key"
    yield from (f"settings.headers.{name}" for name in credentials.headers)
    yield from (f"the query of settings.{setting}" for setting in credentials.queries)
