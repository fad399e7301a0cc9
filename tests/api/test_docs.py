import re

from django.contrib.staticfiles import finders

from gpulse.core.models import Role


def test_the_docs_load_only_our_own_files_and_describe_the_token(as_role, settings):
    viewer = as_role(Role.VIEWER)
    page = viewer.get("/api/v1/docs").content.decode()
    files = re.findall(r'<(?:script|link)[^>]* (?:src|href)="([^"]+)"', page)

    assert f"{settings.STATIC_URL}swagger/swagger-ui-bundle.js" in files
    assert all(finders.find(name.removeprefix(settings.STATIC_URL)) for name in files)
    assert not re.search(r"<script(?![^>]* src=)", page)
    schema = viewer.get("/api/v1/openapi.json").json()
    assert schema["security"] == [{"bearer": []}]
    assert schema["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
