"""Fills in a page's forms and sends them as a browser without scripts would, hidden fields and Referer included."""

from dataclasses import dataclass, field, replace
from html.parser import HTMLParser
from urllib.parse import urlencode, urljoin

from django.contrib.auth.models import User
from django.test import Client

PASSWORD = "a password for tests"


@dataclass(frozen=True)
class Form:
    client: Client
    page: str
    action: str
    values: dict[str, str] = field(default_factory=dict)

    def filled(self, values=None, **more):
        return replace(self, values=self.values | (values or {}) | more)

    def to(self, action):
        """As sent by a button with that `formaction`."""
        return replace(self, action=action)

    def send(self, follow=False, **headers):
        headers = {"Referer": f"http://testserver{self.page}"} | headers
        body = urlencode(self.values)
        return self.client.post(self.action, body, "application/x-www-form-urlencoded", follow=follow, headers=headers)


class _FormReader(HTMLParser):
    def __init__(self, client, page):
        super().__init__()
        self.client, self.page, self.forms = client, page, []
        self._values, self._select, self._textarea = {}, None, None

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        name = None if "disabled" in given or "form" in given else given.get("name")
        if tag == "form":
            self.forms.append(Form(self.client, self.page, urljoin(self.page, given.get("action", "")).split("#")[0]))
            self._values = self.forms[-1].values
        elif tag == "input" and name and (given.get("type") != "checkbox" or "checked" in given):
            self._values[name] = given.get("value", "on" if "checked" in given else "")
        elif tag == "select":
            self._select = name
        elif tag == "option" and self._select and ("selected" in given or self._select not in self._values):
            self._values[self._select] = given.get("value", "")
        elif tag == "textarea" and name:
            self._textarea, self._values[name] = name, ""

    def handle_data(self, data):
        if self._textarea:
            self._values[self._textarea] = data.removeprefix("\n")

    def handle_endtag(self, tag):
        self._textarea = None
        if tag == "select":
            self._select = None


def form_in(response, action=None):
    """The page's last form that is sent to `action`, or to the page itself."""
    page = response.wsgi_request.get_full_path()
    reader = _FormReader(response.client, page)
    reader.feed(response.text)
    return [form for form in reader.forms if form.action == (action or page)][-1]


def open_form(client, page, action=None):
    return form_in(client.get(page), action)


def button_form(client, page):
    """The form through which a page's buttons post."""
    return open_form(client, page, "/logout")


def sign_in(sign_in_page, name="ada"):
    return form_in(sign_in_page).filled(username=name, password=PASSWORD).send(follow=True)


def signed_in_admin(name="ada"):
    User.objects.create_superuser(name, password=PASSWORD)
    client = Client(enforce_csrf_checks=True)
    sign_in(client.get("/login"), name)
    return client
