from datetime import timedelta

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from endpoints.models import Endpoint, Replica
from fleet.models import Node
from gpulse.alerts.incidents import charts, markdown
from gpulse.alerts.incidents.postmortem import postmortem
from gpulse.alerts.models import Incident
from gpulse.core.models import Block, Role, Sample
from gpulse.core.timeseries import store
from tests.support.incidents import incident
from tests.support.rig import gpu, process

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = "# [a](http://example.test) ![b](c) <img src=x> @all www.example.test |\n```\n## Mine\n===\n- *x*"
PIECES = [*"`*_[]()<>#|\\!&~-+=.: \n@a1", "```", "http://", "www.", "&amp;", "1. "]


def kinds_in(document):
    return [part.type for token in PARSER.parse(document) for part in (token, *(token.children or []))]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
@example(HOSTILE)
def test_any_text_stays_one_plain_paragraph_or_one_block(text):
    assert set(kinds_in(markdown.text(text))) <= {"paragraph_open", "inline", "text", "code_inline", "paragraph_close"}
    outside_code = [p.content for t in PARSER.parse(markdown.text(text)) for p in t.children or [] if p.type == "text"]
    assert not any(sign in part for part in outside_code for sign in ("@", "://", "www."))
    assert kinds_in(markdown.block([text]) + "\n\n---") == ["fence", "hr"]


def test_nobodys_text_changes_the_shape_of_a_postmortem(db):
    def shape(text):
        line = {"metric": "running", "subject": text, "times_ms": [1], "values": [1]}
        one = incident(
            **dict.fromkeys(("summary", "fix", "snippet", "endpoint"), text),
            **{name: [text] for name in ("evidence", "log_lines", "took_down")},
            figures={text: text},
            charts={"start_ms": 0, "end_ms": 1, "lines": [line]},
            parent=incident(text),
        )
        one.record("note", text, one.opened_at, text)
        kinds = kinds_in(postmortem(one, one.opened_at))
        return [kind for kind in kinds if kind not in ("text", "code_inline", "softbreak")]

    assert shape(HOSTILE) == shape("plain")


def test_evidence_outlives_the_history_and_the_endpoint(rig, as_role):
    node, server = rig.node(), rig.endpoint(node="gpu-1")
    node.gpus, server.running, server.tokens_per_second = [gpu(processes=[process(60, node.launch(0.8))])], 3, 30
    rig.run(60, step=10)
    server.running, server.waiting = 8, 40
    server.freeze()
    rig.seconds_until(lambda: rig.open("stuck-queue"), step=10)
    stuck = rig.open("stuck-queue")[0].pk
    charts.copy_charts(rig.now)
    Endpoint.objects.all().delete()
    for model in (Node, Sample, Block):
        model.objects.all().delete()
    rig.nodes.clear()
    rig.run(10)
    charts.copy_charts(rig.now + charts.AFTER)

    viewer = as_role(Role.VIEWER)
    page, history = viewer.get(f"/incidents/{stuck}").text, viewer.get(f"/api/v1/incidents/{stuck}/history").json()
    lines = {line["metric"]: line["values"] for line in history["lines"]}
    assert all(f'data-metric="{metric}"' in page for metric in ("waiting", "memory_used_bytes"))
    assert (lines["waiting"][0], lines["waiting"][-1]) == (0, 40)
    assert [mark["kind"] for mark in history["marks"]][:2] == ["opened", "resolved"]
    document = viewer.get(f"/api/v1/incidents/{stuck}/postmortem")
    assert "attachment" in document["Content-Disposition"]
    wanted = ("## Evidence", "## Fix", "## Timeline", "- Resolved: ", "| GPU memory used | gpu-1 GPU 0 | 60.0 GiB |")
    assert [text for text in wanted if text not in document.text] == []


def test_a_long_incidents_copy_is_bounded_keeps_its_gaps_and_is_left_alone_once_settled(rig, django_assert_num_queries):
    rig.endpoint()
    series, began = Replica.objects.get().check_series, rig.now - timedelta(hours=3)
    seconds = [second for second in range(-1800, 10_800, 10) if not 3600 < second < 5400]
    store.add(store.sample(series, began + timedelta(seconds=second), {"waiting": 10}) for second in seconds)
    incident(endpoint="chat", began_at=began, opened_at=began, resolved_at=rig.now - charts.AFTER)
    charts.copy_charts(rig.now)
    (line,) = charts.copy_of(Incident.objects.get()).lines
    assert 100 < len(line.values) <= charts.POINTS_BEFORE + charts.POINTS_SINCE + 1
    assert set(line.values) == {1, None}
    with django_assert_num_queries(1):
        charts.copy_charts(rig.now + timedelta(hours=2))
