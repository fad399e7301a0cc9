import json

import pytest
from typer.testing import CliRunner

from gpulse.agent.errors import AgentError
from gpulse.agent.optional_features import parse_labels
from gpulse.cli.main import app


def test_labels_and_being_ephemeral_go_into_the_report(nvml):
    result = CliRunner().invoke(
        app, ["agent", "--once", "--label", "team=ml", "--label", "k8s.io/x=a=b", "--ephemeral"]
    )
    report = json.loads(result.stdout)
    assert (report["labels"], report["ephemeral"]) == ({"team": "ml", "k8s.io/x": "a=b"}, True)


@pytest.mark.parametrize(
    "pairs", [["team"], ["=a"], ["a="], ["a=b\nc"], ["node=a"], ["a=1", "a=2"], [f"a{n}=1" for n in range(51)]]
)
def test_a_bad_label_is_refused(pairs):
    with pytest.raises(AgentError, match="--label"):
        parse_labels(pairs)
