"""A form that is sent after the sign-in has ended. `test_in_chromium.py` covers what the browser keeps."""

import re

import pytest
from django.contrib.sessions.models import Session

from tests.dashboard.least_roles import LEAST_ROLES
from tests.forms.test_repeated_forms import note_form, notes
from tests.support.html_forms import PASSWORD, button_form, open_form, sign_in

ONLY_POST = [route for route, methods in LEAST_ROLES.items() if set(methods) == {"POST"} and "/api/" not in route]


def test_signing_in_again_returns_to_the_incident_and_shows_the_note_without_adding_it(ada, incident):
    form = note_form(ada, incident, "Drained <gpu-1>")
    Session.objects.all().delete()

    page = sign_in(form.send(follow=True))

    assert (page.status_code, page.wsgi_request.path) == (200, f"/incidents/{incident}")
    assert "Drained &lt;gpu-1&gt;" in page.text and notes(ada, incident) == []


def test_a_forged_form_is_neither_carried_out_nor_shown_after_signing_in(ada, incident):
    form = note_form(ada, incident, "Call this number").filled(csrfmiddlewaretoken="")
    Session.objects.all().delete()

    page = sign_in(form.send(follow=True, Referer="https://elsewhere.invalid/"))

    assert page.status_code == 200 and "Call this number" not in page.text and notes(ada, incident) == []


@pytest.mark.parametrize(
    "referer", ["http://testserver//elsewhere.invalid/", "https://elsewhere.invalid/a", "http://["]
)
def test_signing_in_again_never_leads_to_another_site(ada, referer):
    form = open_form(ada, "/tokens")
    Session.objects.all().delete()
    assert form.send(Referer=referer)["Location"] == "/login?next=/tokens"


def test_no_password_is_kept(ada):
    form = open_form(ada, "/account").filled(current=PASSWORD, new="another password", again="another password")
    Session.objects.all().delete()
    response = form.send()
    assert (response["Location"], list(response.cookies), Session.objects.count()) == (
        "/login?next=/account",
        ["gpulse_session"],
        0,
    )


def test_opening_a_url_that_only_takes_a_form_leads_to_a_page_and_changes_nothing(ada, incident):
    pages = {route: ada.get(re.sub(r"<\w+>", str(incident), route), follow=True) for route in ONLY_POST}
    assert {route: page.status_code for route, page in pages.items() if page.status_code != 200} == {}
    assert ada.get(f"/api/v1/incidents/{incident}").json()["acknowledged_at"] is None


def test_a_form_that_is_sent_to_a_page_that_takes_none_gets_an_explanation(ada):
    response = button_form(ada, "/").to("/rules").send()
    assert response.status_code == 405 and "Nothing was changed" in response.text


def test_a_form_from_before_the_latest_sign_in_is_explained_with_a_way_back(ada, incident):
    form = note_form(ada, incident)
    Session.objects.all().delete()
    sign_in(ada.get("/login"))

    response = form.send()

    assert response.status_code == 403 and notes(ada, incident) == []
    assert f'href="/incidents/{incident}">Go back to the form' in response.text
