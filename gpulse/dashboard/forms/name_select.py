"""The widget that picks a node or an endpoint by name, in a fleet of any size."""

from typing import Any

from django import forms
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

MAX_OPTIONS = 50


class NameSelect(forms.Select):
    """A drop-down list of names. With too many to scroll through, it is a text box that suggests names instead."""

    def render(self, name: str, value: Any, attrs: dict[str, Any] | None = None, renderer: Any = None) -> SafeString:
        names = [(choice,) for choice, _ in self.choices if choice]
        if len(names) <= MAX_OPTIONS:
            return super().render(name, value, attrs, renderer)
        list_id = f"{name}-names"
        box = forms.TextInput({"list": list_id, "placeholder": "type a name", "autocomplete": "off"})
        options = format_html_join("", '<option value="{}">', names)
        return format_html('{}<datalist id="{}">{}</datalist>', box.render(name, value, attrs), list_id, options)
