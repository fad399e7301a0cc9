import json

import pytest
from pydantic import ValidationError

from gpulse.protocol.report import Gpu, NvLink
from gpulse.protocol.report_size import report_json

LINKS = [NvLink(0, True, 0), NvLink(1, False), NvLink(17, True, 12)]


def card(links):
    return Gpu.model_validate_json(json.dumps({"uuid": "GPU-0", "index": 0, "nvlinks": links}))


def test_links_are_sent_as_one_text_and_shown_as_a_list():
    gpu = card("0:up:0,1:down,17:up:12")
    assert gpu.nvlinks == LINKS
    assert json.loads(report_json(gpu))["nvlinks"] == "0:up:0,1:down,17:up:12"
    shown = gpu.model_dump(mode="json")["nvlinks"]
    assert shown[1] == {"index": 1, "active": False, "errors": None}
    assert card(shown) == gpu


@pytest.mark.parametrize("links", [None, []])
def test_no_links_and_unknown_links_stay_apart(links):
    assert Gpu.model_validate_json(report_json(card(links))).nvlinks == links


def test_gpus_with_the_same_links_do_not_share_a_list():
    assert card("0:up").nvlinks is not card("0:up").nvlinks


@pytest.mark.parametrize("text", ["", "0", "0:sideways", "0:up,", "-1:up", "0:up\n", ",".join(["0:up"] * 65)])
def test_other_text_is_refused_with_the_form(text):
    with pytest.raises(ValidationError, match="0:up:0,1:down"):
        card(text)
