"""Django's configuration of the dashboard app."""

from django.apps import AppConfig


class DashboardConfig(AppConfig):
    name = "gpulse.dashboard"

    def ready(self) -> None:
        from gpulse.fleetfile.audit import track_audited_models

        track_audited_models()
