"""No form overwrites settings that its user has not seen."""

import threading
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import pytest
from django.db import connections

from gpulse.alerts.models import Receiver
from gpulse.capacity.cost.prices import Prices
from tests.support.html_forms import form_in, open_form, signed_in_admin

JSON = "application/json"
# The page, where its form is sent, a field, and three values for it.
EDIT_FORMS = {
    "rule": ("/tune-rule/latency", None, "fleet-pending", "7m", "8m", "9m"),
    "alert settings": ("/rules", "/alert-settings", "group_wait", "7m", "8m", "9m"),
    "prices": ("/cost/prices", None, "currency", "EUR", "GBP", "CHF"),
    "endpoint": ("/edit-endpoint/chat", None, "model", "llama", "qwen", "gemma"),
    "receiver": ("/receivers/ops", None, "labels", "team=a", "team=b", "team=c"),
    "window": ("/silences?window=patching", "/add-window", "window-duration", "3h", "4h", "5h"),
}
every_edit_form = pytest.mark.parametrize(
    ("page", "action", "name", "theirs", "mine", "later"), EDIT_FORMS.values(), ids=EDIT_FORMS
)


@pytest.fixture
def ada(ada, as_role):
    for route, body in {
        "endpoints": {"name": "chat", "url": "gpu-1.invalid:8000"},
        "receivers": {"name": "ops", "webhook": "http://hooks.invalid/first-secret"},
        "maintenance-windows": {"name": "patching", "days": "sat", "start": "02:00", "duration": "2h", "node": "a"},
    }.items():
        assert as_role("admin").post(f"/api/v1/{route}", body, JSON).status_code < 300
    return ada


@every_edit_form
def test_a_stale_form_says_what_is_stored_keeps_what_was_typed_and_saves_when_sent_again(
    ada, page, action, name, theirs, mine, later
):
    stale = open_form(ada, page, action)
    assert open_form(signed_in_admin("bob"), page, action).filled({name: theirs}).send().status_code == 302

    refused = stale.filled({name: mine}).send()

    assert open_form(ada, page, action).values[name] == theirs
    assert "Not saved" in refused.text and f"is “{theirs}”. " in unescape(refused.text)
    assert (again := form_in(refused, action)).values[name] == mine
    assert again.send().status_code == 302
    assert open_form(ada, page, action).values[name] == mine


@every_edit_form
def test_saving_over_a_conflict_does_not_overwrite_a_still_later_change(ada, page, action, name, theirs, mine, later):
    stale = open_form(ada, page, action)
    open_form(ada, page, action).filled({name: theirs}).send()
    told = form_in(stale.filled({name: mine}).send(), action)
    open_form(ada, page, action).filled({name: later}).send()

    assert "Not saved" in told.send().text
    assert open_form(ada, page, action).values[name] == later


@every_edit_form
def test_a_change_to_other_settings_is_no_conflict(ada, page, action, name, theirs, mine, later):
    form = open_form(ada, page, action)
    for other_page, other_action, other_name, value, *_ in EDIT_FORMS.values():
        if other_page != page:
            assert open_form(ada, other_page, other_action).filled({other_name: value}).send().status_code == 302
    assert form.filled({name: mine}).send().status_code == 302


def test_a_second_window_with_the_same_name_is_refused_and_can_be_renamed(ada):
    typed = {"window-name": "patching", "window-start": "23:00", "window-duration": "1h", "window-node": "b"}
    refused = open_form(ada, "/silences", "/add-window").filled(typed).send()

    assert "already a window named patching" in refused.text
    assert form_in(refused, "/add-window").filled({"window-name": "backups"}).send().status_code == 302
    windows = ada.get("/api/v1/maintenance-windows").json()["items"]
    assert [(window["name"], window["node"]) for window in windows] == [("patching", "a"), ("backups", "b")]


def test_the_api_says_when_it_has_replaced_a_window(ada, as_role):
    body = {"name": "patching", "start": "03:00", "duration": "1h"}
    responses = [as_role("admin").post("/api/v1/maintenance-windows", body, JSON).json() for _ in range(2)]
    assert [response["warnings"] for response in responses] == [["It replaced another window named patching."], []]


def test_a_new_secret_is_a_conflict_and_is_not_shown(ada, as_role):
    stale = open_form(ada, "/receivers/ops")
    as_role("admin").post("/api/v1/receivers", {"name": "ops", "webhook": "http://hooks.invalid/their-secret"}, JSON)

    refused = stale.filled(webhook="http://hooks.invalid/typed").send()

    assert "Not saved" in refused.text and "-secret" not in refused.text
    assert form_in(refused).values["webhook"] == "http://hooks.invalid/typed"


def test_an_error_in_a_stale_form_or_a_connection_test_does_not_hide_the_conflict(ada):
    stale = open_form(ada, "/edit-endpoint/chat")
    open_form(ada, "/edit-endpoint/chat").filled(model="llama").send()
    tested = form_in(stale.filled(test="1", interval="soon").send())
    assert "changed after you opened" in tested.filled(interval="").send().text


def test_the_form_of_a_removed_endpoint_keeps_what_was_typed(ada, as_role):
    stale = open_form(ada, "/edit-endpoint/chat")
    as_role("admin").delete("/api/v1/endpoints/chat")

    refused = stale.filled(model="qwen").send()

    assert "removed or renamed" in refused.text and ada.get("/api/v1/endpoints").json()["count"] == 0
    form_in(refused).send()
    assert ada.get("/api/v1/endpoints/chat").json()["settings"]["model"] == "qwen"


def test_the_form_of_a_removed_receiver_keeps_what_was_typed(ada, as_role):
    as_role("admin").post("/api/v1/receivers", {"name": "pager", "pagerduty": "first-key"}, JSON)
    stale = open_form(ada, "/receivers/pager")
    as_role("admin").delete("/api/v1/receivers/pager")

    refused = stale.filled(labels="team=a", pagerduty="second-key").send()

    assert "pager has been removed" in refused.text and ada.get("/receivers/pager").status_code == 404
    form_in(refused).send()
    assert Receiver.objects.get(name="pager").labels == {"team": "a"}


@pytest.mark.parametrize("button", ["test-receiver", "remove-receiver"])
def test_a_button_of_a_removed_receiver_leads_back_to_the_list(as_role, button):
    assert "ops has been removed" in as_role("admin").post(f"/{button}/ops", follow=True).text


def test_of_two_forms_that_are_saved_at_once_only_one_is_stored(transactional_db, monkeypatch):
    forms = [open_form(signed_in_admin(name), "/cost/prices").filled(currency=name) for name in ("EUR", "GBP")]
    both_checked, store = threading.Barrier(2), Prices.store

    def store_once_both_are_checked(prices):
        try:
            both_checked.wait(0.5)
        except threading.BrokenBarrierError:
            both_checked.abort()
        store(prices)

    def send(form):
        try:
            return form.send().status_code
        finally:
            connections.close_all()

    monkeypatch.setattr(Prices, "store", store_once_both_are_checked)
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(send, forms)) == [302, 400]
