import json
from random import Random

import pytest

from gpulse.bench import datasets
from gpulse.bench.datasets import read_dataset
from gpulse.bench.errors import BadInput


def conversation(question, answer="an answer of about eight tokens."):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


def test_sharegpt_is_sampled_across_blocks_within_vllms_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "_BLOCK_CHARACTERS", 50)
    unfit = [
        {"conversations": []},
        conversation("hi"),
        conversation("long " * 1000),
        conversation("why is it like that?", "no"),
    ]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([*unfit, *(conversation(f"question [{n}], in ünicode") for n in range(100))], indent=1))
    one, same, other = (read_dataset(path, "sharegpt", 10, None, Random(seed)) for seed in (1, 1, 2))
    assert (one.usable, len(set(one.prompts)), {prompt.output_tokens for prompt in one.prompts}) == (100, 10, {8})
    assert one == same != other
    assert read_dataset(path, "sharegpt", 2, 77, None).prompts[1].text == "question [0], in ünicode"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_lines_are_read_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(
        '{"prompt": "é", "output_tokens": 3}\r\n\r\n{"prompt": "b", "output_tokens": "4"}'.encode(encoding)
    )
    prompts = read_dataset(path, "custom", 9, None, None).prompts
    assert [(prompt.text, prompt.output_tokens) for prompt in prompts] == [("é", 3), ("b", 4)]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "holds no prompt"),
        (b'{"prompt": "a", "output_tokens": 1}\n{"prompt": ', "entry 2 is not valid JSON"),
        (b'{"text": "a"}', 'entry 1 has no text under "prompt"'),
        (b'{"prompt": "a", "output_tokens": NaN}', "output_tokens"),
        (b"\x1f\x8b\x08\x08", "entry 1 is not valid JSON"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, problem):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(BadInput, match=problem):
        read_dataset(tmp_path / "bad", "custom", 9, None, None)
