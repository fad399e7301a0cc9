from gpulse.core.models import Role


def test_a_wrong_route_or_method_is_answered_in_json_too(as_role):
    viewer = as_role(Role.VIEWER)
    answers = [viewer.get("/api/v1/nothing"), viewer.delete("/api/v1/me"), viewer.get("/api/v1/enrol")]
    assert [(answer.status_code, answer.get("Allow")) for answer in answers] == [
        (404, None),
        (405, "GET"),
        (405, "POST"),
    ]
    assert all("/api/v1/docs" in answer.json()["detail"] for answer in answers)
    assert viewer.get("/api/v1/nodes/nothing").json() == {"detail": "there is nothing by that name"}
    assert "html" in viewer.get("/nothing")["Content-Type"]
