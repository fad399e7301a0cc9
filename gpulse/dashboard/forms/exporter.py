"""The form that adds a node by its dcgm-exporter."""

from gpulse.dashboard.forms.base import SpecForm, text_field


class ExporterForm(SpecForm):
    dcgm = text_field("Exporter URL")
    name = text_field("Name")
