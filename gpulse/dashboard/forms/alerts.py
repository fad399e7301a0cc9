"""The forms of silences, maintenance windows, a rule's tuning and the general alert settings."""

from collections.abc import Mapping
from typing import Any, Self

from django import forms
from django.http import QueryDict

from gpulse.alerts.api.rules import RuleOut
from gpulse.alerts.matchers import MaintenanceWindow, Matcher
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import LabelOverride, RuleOptions, RuleOverrides
from gpulse.alerts.rule_settings import GENERAL
from gpulse.alerts.settings import AlertSettings
from gpulse.dashboard.forms.base import SpecForm, text_field
from gpulse.dashboard.submissions.versions import FormVersion

_MAX_OVERRIDES = 200
SETTING_LABELS = {
    "pending": ("Wait", "How long a fault must last to be an incident, unless its rule has a wait of its own."),
    "group_wait": ("Group for", "How long a message waits for others to join it."),
    "repeat_interval": ("Repeat every", "While it is open and unacknowledged. 0s is never."),
    "stable_after": ("Stable after", "How long a restarted engine, or an incident that flaps, must stay well."),
    "idle_after": ("Idle after", "How long a billed worker may have nothing to do."),
    "reserved_limit_percent": ("Reserved limit, %", "A card is flagged if its driver reserves more of it than this."),
    "headroom_percent": ("Headroom, %", "How much more of such a card engines should leave unasked for."),
}


class LabelsField(forms.CharField):
    def __init__(self, help_text: str) -> None:
        widget = forms.Textarea({"rows": 2, "placeholder": "team=search", "spellcheck": "false"})
        super().__init__(label="Labels", help_text=help_text, required=False, widget=widget)

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(f"{name}={text}" for name, text in value.items()) if isinstance(value, dict) else value

    def clean(self, value: Any) -> dict[str, str]:
        pairs = [line.partition("=") for line in super().clean(value).splitlines() if line.strip()]
        labels = {name.strip(): text.strip() for name, _, text in pairs}
        if not all(labels) or not all(labels.values()) or len(labels) < len(pairs):
            raise forms.ValidationError("Write name=value, one to a line, and each name once.")
        return labels


def _choice(label: str, choices: list[tuple[str, str]]) -> forms.ChoiceField:
    return forms.ChoiceField(label=label, choices=choices, required=False)


def _number(value: object) -> object:
    return f"{value:.15g}" if isinstance(value, float) else value


class AlertForm(SpecForm):
    def __init__(self, data: QueryDict | None, **options: Any) -> None:
        super().__init__(data, label_suffix="", **options)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.cleaned_data.items() if value}


class MatcherForm(AlertForm):
    rule = text_field("Rule", placeholder="any")
    endpoint = text_field("Endpoint", placeholder="any")
    node = text_field("Node", placeholder="any")
    labels = LabelsField("One to a line. All that you fill in must match, and * stands for any text.")
    all = forms.BooleanField(label="Everything, in the whole fleet", required=False)

    def __init__(self, data: QueryDict | None, **options: Any) -> None:
        super().__init__(data, **options)
        for name in ("rule", "endpoint", "node"):
            self.fields[name].widget.attrs |= {"list": f"known-{name}", "autocapitalize": "none"}

    def clean(self) -> None:
        if not self.errors and self.cleaned_data["all"] == bool(self.given().keys() & Matcher.model_fields.keys()):
            self.add_error(None, "Name a rule, an endpoint, a node or a label, or else tick Everything.")


class SilenceForm(MatcherForm):
    duration = text_field("For", "Such as 30m, 4h or 2d.")
    starts_at = forms.CharField(
        label="From, in UTC",
        help_text="Empty starts it at once.",
        required=False,
        widget=forms.TextInput({"type": "datetime-local"}),
    )
    comment = text_field("Comment", placeholder="driver upgrade")


class MaintenanceWindowForm(MatcherForm):
    name = text_field("Name", placeholder="patching")
    days = text_field("Days", "Empty for every day.", "sat sun")
    start = text_field("Start", placeholder="02:00")
    duration = text_field("For", placeholder="2h")
    timezone = text_field("Time zone", "Such as Europe/Berlin.", "UTC")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in super().given().items() if name != "all"}

    @classmethod
    def showing(cls, window: MaintenanceWindow) -> Self:
        """The form that edits this window."""
        values = window.model_dump(mode="json")
        values |= {"days": " ".join(window.days), "start": values["start"].removesuffix(":00")}
        values["all"] = not any(values[name] for name in Matcher.model_fields)
        form = cls(None, prefix="window", initial=values)
        form.fields["name"].widget.attrs["readonly"] = True
        return form


class AlertSettingsForm(AlertForm):
    def __init__(self, data: QueryDict | None, settings: AlertSettings) -> None:
        written = settings.model_dump(mode="json", exclude_unset=True)
        super().__init__(data, initial={name: _number(value) for name, value in written.items()})
        self.version = FormVersion({name: written.get(name) for name in GENERAL}, data)
        defaults = AlertSettings().model_dump(mode="json")
        for name in sorted(GENERAL, key=lambda name: [*SETTING_LABELS, name].index(name)):
            label, meaning = SETTING_LABELS.get(name, (name, ""))
            self.fields[name] = text_field(label, meaning, str(_number(defaults[name])))


class RuleOptionsForm(AlertForm):
    """An empty field is not stored, and so follows the default, or in an override the fleet's setting."""

    def __init__(self, data: QueryDict | None, rule: RuleOut, written: Mapping[str, Any], prefix: str) -> None:
        initial = {f"thresholds__{name}": _number(value) for name, value in written.get("thresholds", {}).items()}
        initial |= {**written, "enabled": {True: "on", False: "off", None: ""}[written.get("enabled")]}
        super().__init__(data, initial=initial, prefix=prefix)
        self.is_override = is_override = prefix != "fleet"
        self.place = f" of override {int(prefix.removeprefix('override')) + 1}" if is_override else ""
        inherited = ("", "as for the fleet")
        if is_override:
            self.fields["labels"] = LabelsField("One to a line. endpoint=NAME and node=NAME work too.")
        switch = [inherited, ("on", "on")] if is_override else [("", "on")]
        self.fields["enabled"] = _choice("State", [*switch, ("off", "off")])
        severities = [(name, name) for name in Severity.values]
        self.fields["severity"] = _choice("Severity", [inherited if is_override else ("", "as it judges"), *severities])
        self.fields["pending"] = text_field(
            "Wait", "How long it must last first.", rule.pending if is_override else rule.default_pending
        )
        for name, threshold in rule.thresholds.items():
            usual = threshold.value if is_override else threshold.default
            placeholder = "off" if usual is None else str(_number(usual))
            self.fields[f"thresholds__{name}"] = text_field(name, threshold.meaning, placeholder)
        if is_override and written:
            self.fields["remove"] = forms.BooleanField(label="Remove this override", required=False)

    @property
    def is_wanted(self) -> bool:
        return any(field.data for field in self) and not self.data.get(self.add_prefix("remove"))

    def tuning(self) -> RuleOptions | None:
        if not self.is_valid():
            return None
        given = self.given()
        names = [name for name in given if name.startswith("thresholds__")]
        given["thresholds"] = {name.removeprefix("thresholds__"): given.pop(name) for name in names}
        return self.validated(LabelOverride, given) if self.is_override else self.validated(RuleOptions, given)


class RuleForms:
    """The fleet's tuning, each override's, and an empty form for one more."""

    def __init__(self, data: QueryDict | None, rule: RuleOut) -> None:
        written: list[dict[str, Any]] = [*rule.tuning.get("overrides", []), {}]
        if data:  # which may have been filled in when there were more, or fewer
            count = sum(f"override{index}-labels" in data for index in range(_MAX_OVERRIDES))
            written = [{"labels": {}}] * (count - 1) + [{}]
        self.version = FormVersion(rule.tuning, data)
        self.fleet = RuleOptionsForm(data, rule, rule.tuning, "fleet")
        self.overrides = [RuleOptionsForm(data, rule, one, f"override{index}") for index, one in enumerate(written)]

    def tuning(self) -> RuleOverrides | None:
        fleet, overrides = self.fleet.tuning(), [form.tuning() for form in self.overrides if form.is_wanted]
        if fleet is None or None in overrides:
            return None
        return RuleOverrides.model_validate(dict(fleet) | {"overrides": overrides})
