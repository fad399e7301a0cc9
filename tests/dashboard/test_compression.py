"""What is compressed, and what a browser may cache."""

import gzip
import re
from pathlib import Path

import pytest
from django.contrib.staticfiles import finders
from django.templatetags.static import static

from gpulse.core.models import Role
from tests.support.rig import gpu

GZIP = {"Accept-Encoding": "gzip, br"}


def test_a_static_file_is_compressed_for_those_who_accept_that_and_cached_for_good(client):
    source = Path(finders.find("live.js")).read_bytes()
    plain, packed = client.get(static("live.js")), client.get(static("live.js"), headers=GZIP)
    assert (plain.getvalue(), plain.get("Content-Encoding")) == (source, None)
    body = packed.getvalue()
    assert (gzip.decompress(body), int(packed["Content-Length"])) == (source, len(body))
    for response in (plain, packed):
        assert "immutable" in response["Cache-Control"] and response["Vary"] == "Accept-Encoding"


def test_a_static_url_of_another_version_is_served_but_not_cached(client):
    response = client.get("/static/0123456789ab/live.js")
    assert response.getvalue() and response["Cache-Control"] == "no-store"


@pytest.mark.parametrize("path", ["/", "/api/v1/nodes", "/api/v1/gpus.csv"])
def test_pages_json_and_csv_are_compressed(rig, as_role, path):
    rig.node("gpu-1").gpus = [gpu(f"GPU-{index}", [], index=index) for index in range(8)]
    rig.run(10, step=10)
    response = as_role(Role.VIEWER).get(path, headers=GZIP)
    assert response.status_code == 200 and len(gzip.decompress(response.content)) > len(response.content)


def test_a_page_that_shows_a_secret_is_not_compressed(as_role):
    response = as_role(Role.ADMIN).post("/add-node", headers=GZIP)
    assert re.search(r"Bearer \S+", response.text) and "Content-Encoding" not in response
