"""The form that adds a node by its dcgm-exporter."""

from gpulse.dashboard.forms.base import SpecForm, text_field


class ExporterForm(SpecForm):
    dcgm = text_field("Exporter's address")
    name = text_field("Name")
