import pytest

from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules import RULES
from gpulse.core.models import Role, Setting

JSON = {"content_type": "application/json"}


@pytest.fixture
def admin(as_role, monkeypatch):
    rule = next(rule for rule in RULES if rule.name == "endpoint-down")
    monkeypatch.setattr(rule, "thresholds", {"heat_percent": Threshold(80, "How hot", most=100)}, raising=False)
    return as_role(Role.ADMIN)


def stored():
    return Setting.objects.filter(name="alerts").values_list("value", flat=True).first()


def as_shown(page):
    forms = page.context["forms"]
    return {field.html_name: field.value() or "" for form in (forms.fleet, *forms.overrides) for field in form}


def test_every_rule_is_listed_and_saving_its_form_as_shown_stores_nothing(admin, as_role):
    listing = as_role(Role.VIEWER).get("/rules").text
    assert "How hot" in listing and "tune-rule" not in listing
    for rule in RULES:
        assert f'id="{rule.name}"' in listing
        assert admin.post(f"/tune-rule/{rule.name}", as_shown(admin.get(f"/tune-rule/{rule.name}"))).status_code == 302
    assert stored() == {}
    assert admin.get("/api/v1/rules").json()["count"] == len(RULES)


def test_the_form_adds_keeps_and_removes_an_override(admin):
    def save(**typed):
        typed = {name.replace("_", "-", 1): text for name, text in typed.items()}
        return admin.post(
            "/tune-rule/endpoint-down", as_shown(admin.get("/tune-rule/endpoint-down")) | typed, follow=True
        )

    assert "Labels is required" in save(override0_severity="info").text
    assert "must be from 0 to 100" in save(fleet_thresholds__heat_percent="101").text
    page = save(
        fleet_pending="0s", override0_labels="team=lab", override0_enabled="off", override0_thresholds__heat_percent="0"
    )
    assert "No endpoint or node has the label team=lab" in page.text
    override = {"labels": {"team": "lab"}, "enabled": False, "thresholds": {"heat_percent": 0}}
    save()
    assert stored() == {"rules": {"endpoint-down": {"pending": "0s", "overrides": [override]}}}
    save(override0_remove="on")
    assert stored() == {"rules": {"endpoint-down": {"pending": "0s"}}}


def test_a_rule_turned_off_by_the_api_resolves_its_incident(rig, admin, as_role):
    server = rig.endpoint()
    rig.run(10)
    server.close_port()
    rig.seconds_until(rig.open, step=10)
    assert as_role(Role.OPERATOR).put("/api/v1/rules/endpoint-down", {"enabled": False}, **JSON).status_code == 403
    assert "did you mean heat_percent" in admin.put("/api/v1/rules/endpoint-down", {"heat_precent": 1}, **JSON).text
    tuned = admin.put("/api/v1/rules/endpoint-down", {"enabled": False, "heat_percent": 70}, **JSON).json()
    assert (tuned["enabled"], tuned["thresholds"]["heat_percent"]["value"]) == (False, 70)
    rig.run(5)
    assert rig.open() == []


def test_general_settings_are_replaced_and_leave_the_rules_alone(rig, admin):
    rig.configure(pending="5s", rules={"gpu-lost": {"severity": "info"}})
    assert "Pending period must be a duration" in admin.post("/alert-settings", {"pending": "soon"}).text
    admin.post("/alert-settings", {"repeat_interval": "1h", "pending": ""})
    assert stored() == {"repeat_interval": "1h", "rules": {"gpu-lost": {"severity": "info"}}}
    answer = admin.put("/api/v1/alert-settings", {"group_wait": "0s", "rules": {}}, **JSON).json()
    assert (answer["settings"], answer["defaults"]["group_wait"]) == ({"group_wait": "0s"}, "10s")
