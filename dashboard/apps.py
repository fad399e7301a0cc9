from django.apps import AppConfig


class DashboardConfig(AppConfig):
    name = "dashboard"

    def ready(self) -> None:
        from inventory.audited import track_audited_models

        track_audited_models()
