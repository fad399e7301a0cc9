"""Registers the alerts app, and updates the endpoint name on incidents when an endpoint is renamed."""

from django.apps import AppConfig
from django.db.models.signals import post_save


class AlertsConfig(AppConfig):
    name = "gpulse.alerts"

    def ready(self) -> None:
        from gpulse.alerts.incidents.subjects import follow_rename

        post_save.connect(follow_rename, sender="endpoints.Endpoint")
