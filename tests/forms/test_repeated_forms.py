"""A form takes effect once, however often a double click or a reload sends it."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
from django.apps import apps
from django.contrib.auth import authenticate
from django.contrib.auth.models import User
from django.db import connections
from django.utils import timezone

from gpulse.alerts.incidents import acknowledgements
from tests.support.html_forms import PASSWORD, button_form, open_form, signed_in_admin

TOKEN = re.compile(r"gpulse_[\w-]{40,}")


def count(client, route):
    return client.get(f"/api/v1/{route}").json()["count"]


def notes(client, incident):
    entries = client.get(f"/api/v1/incidents/{incident}/timeline").json()["items"]
    return [entry["text"] for entry in entries if entry["kind"] == "note"]


def note_form(client, incident, text="Restarted it"):
    return button_form(client, f"/incidents/{incident}").to(f"/add-note/{incident}").filled(note=text)


def test_a_double_click_on_create_token_makes_one_token_shows_it_and_stores_it_nowhere(ada):
    form = open_form(ada, "/tokens").filled(name="deploys")
    first, second = form.send(), form.send()

    assert count(ada, "tokens") == count(ada, "audit?text=/tokens") == 1
    assert (token := TOKEN.search(first.text)[0]) in second.text and "no-store" in second["Cache-Control"]
    assert token not in str([list(model._base_manager.values()) for model in apps.get_models()])


@pytest.mark.parametrize("later", [timedelta(minutes=2), timedelta(days=13), timedelta(hours=-1)])
def test_a_later_reload_neither_makes_a_token_nor_shows_the_first(ada, monkeypatch, later):
    (form := open_form(ada, "/tokens").filled(name="deploys")).send()
    then = timezone.now() + later
    monkeypatch.setattr(timezone, "now", lambda: then)

    reloaded = form.send()

    assert count(ada, "tokens") == 1
    assert "Already done" in reloaded.text and not TOKEN.search(reloaded.text)


def test_a_reload_after_signing_out_shows_no_token(ada):
    (form := open_form(ada, "/tokens").filled(name="deploys")).send()
    button_form(ada, "/").send()
    assert not TOKEN.search(form.send(follow=True).text)


def test_a_reload_of_reset_password_leaves_the_password_that_was_shown(ada):
    User.objects.create_user("bob", password="the old one")
    form = button_form(ada, "/users").to("/users/bob/reset-password")
    shown = re.search(r"shown-once.*?<code[^>]*>([^<]+)", form.send().text, re.DOTALL)[1]
    form.send()
    assert authenticate(username="bob", password=shown)


@pytest.mark.parametrize(
    ("page", "action", "typed", "route"),
    [
        ("/silences", "/add-silence", {"endpoint": "chat"}, "silences"),
        ("/add-endpoint", None, {"name": "chat", "url": "gpu-1.invalid:8000"}, "endpoints"),
        ("/receivers", None, {"name": "ops", "webhook": "http://hooks.invalid/a"}, "receivers"),
        ("/add-node", None, {}, "tokens"),
    ],
)
def test_a_double_click_adds_one_and_reports_success(ada, page, action, typed, route):
    form = open_form(ada, page, action).filled(typed)
    form.send()
    second = form.send(follow=True)
    assert (count(ada, route), second.status_code) == (1, 200) and "Not saved" not in second.text


def test_a_double_click_on_save_is_no_conflict_with_itself_and_keeps_the_message(ada):
    form, cookies = open_form(ada, "/tune-rule/latency").filled({"fleet-pending": "7m"}), copy.deepcopy(ada.cookies)
    form.send()
    ada.cookies = cookies  # a browser drops the first response
    assert "Saved latency." in form.send(follow=True).text


def test_the_same_note_from_two_page_loads_and_two_notes_from_one_all_count(ada, incident):
    for form in (note_form(ada, incident), note_form(ada, incident)):
        form.send(), form.send()
    form.filled(note="It is back").send()
    assert notes(ada, incident) == ["Restarted it", "Restarted it", "It is back"]


def test_a_refused_form_can_be_sent_again_once_the_obstacle_is_gone(ada, as_role):
    api, typed = as_role("admin"), {"name": "chat", "url": "gpu-1.invalid:8000"}
    api.post("/api/v1/endpoints", typed, "application/json")
    form = open_form(ada, "/add-endpoint").filled(typed)
    assert form.send().status_code == 400
    api.delete("/api/v1/endpoints/chat")
    assert (form.send().status_code, count(ada, "endpoints")) == (302, 1)


def send_twice_at_once(form, monkeypatch, owner, name):
    """The first request is held inside `owner.name` until the second has been running for a while."""
    entered, original = threading.Event(), getattr(owner, name)

    def slow(*arguments):
        entered.set()
        threading.Event().wait(0.5)
        return original(*arguments)

    def send(form):
        try:
            return form.send()
        finally:
            connections.close_all()

    monkeypatch.setattr(owner, name, slow)
    with ThreadPoolExecutor() as pool:
        dropped = pool.submit(send, replace(form, client=copy.deepcopy(form.client)))
        assert entered.wait(30)
        shown = pool.submit(send, form)
        return dropped.result(), shown.result()


def test_two_requests_in_flight_make_one_note(transactional_db, ada, incident, monkeypatch):
    first, second = send_twice_at_once(note_form(ada, incident), monkeypatch, acknowledgements, "add_note")
    assert notes(ada, incident) == ["Restarted it"] and first["Location"] == second["Location"]


def test_a_double_click_on_change_password_leaves_one_signed_in(transactional_db, monkeypatch):
    ada = signed_in_admin()
    form = open_form(ada, "/account").filled(
        current=PASSWORD, new="another long password", again="another long password"
    )
    send_twice_at_once(form, monkeypatch, User, "set_password")
    assert "Your password is changed" in ada.get("/account").text
