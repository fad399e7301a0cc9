import pytest

from gpulse.clients.generation_probe import EMBEDDINGS_PATH, ProbeOutcome, ProbePrompt
from gpulse.clients.output_checks import ModelOutput, OutputFlaw
from tests.clients.test_generation_probe import DONE, event, probe

PARIS = ProbePrompt("The capital of France?", "Paris")


def says(*pieces, finish="stop", thinking=()):
    thoughts = [event(delta={"reasoning": piece}) for piece in thinking]
    words = [event(delta={"content": piece}) for piece in pieces]
    return [*thoughts, *words, event(delta={}, finish_reason=finish), DONE]


@pytest.mark.parametrize(
    "text",
    ["!!!!!!!!", "Sure!!!!!!!", "GGGGGGGG", "the " * 8, "\ufffd" * 8, "<unk>" * 8, "\0" * 8, "1, 2" + " and so" * 40],
)
def test_a_model_that_is_stuck_on_a_token_is_degenerate(text):
    assert ModelOutput(text, tokens=8).degenerate_part
    assert ModelOutput("", reasoning=text, tokens=8).degenerate_part


@pytest.mark.parametrize(
    "text",
    [
        "1, 2, 3,",
        "1\n2\n3\n4\n",
        "Sure!!! Here",
        "Hmm......",
        "ha ha ha",
        "1000000",
        "One third is 0." + "3" * 50,
        "Counting\n" + "=" * 80,
        "| n |\n" + "|---" * 40,
        "一、二、三、四",
        "\n\n\n\n",
        "",
    ],
)
def test_ordinary_text_is_not(text):
    assert not ModelOutput(text, tokens=8).degenerate_part


def test_a_rule_in_few_tokens_or_a_repeat_that_ends_by_itself_is_not_either():
    assert not ModelOutput("-" * 32, tokens=2).degenerate_part
    assert not ModelOutput("la " * 8, tokens=8, has_ended=True).degenerate_part


@pytest.mark.parametrize(
    ("answer", "flaw"),
    [
        (says("It is ", "PA", "RIS."), None),
        (says("Lyon"), OutputFlaw.WRONG_ANSWER),
        (says(), OutputFlaw.WRONG_ANSWER),
        (says("Lyon", thinking=["Paris?"]), OutputFlaw.WRONG_ANSWER),
        (says("<think>Paris?</think>", "Lyon"), OutputFlaw.WRONG_ANSWER),
        (says("Well, there are many", finish="length"), OutputFlaw.WRONG_ANSWER),
        (says(thinking=["Let me see"], finish="length"), None),
        (says("It is", thinking=["Let me see"], finish="length"), None),
        (says("<think>", "Let me see", finish="length"), None),
        (says(finish="length"), None),
        (says("Paris", *"!" * 20, finish="length"), OutputFlaw.DEGENERATE),
        ({"choices": [{"message": {"content": "Lyon"}, "finish_reason": "stop"}]}, OutputFlaw.WRONG_ANSWER),
    ],
)
def test_only_the_answer_is_checked_and_running_out_of_tokens_while_thinking_is_not_wrong(answer, flaw):
    result, server = probe(answer, question=PARIS)
    assert (result.outcome, result.flaw) == (ProbeOutcome.ANSWERED, flaw)
    assert server.requests[0].body["messages"][0]["content"] == PARIS.prompt


def test_a_wrong_answer_is_kept_as_one_short_line_without_our_key_and_a_right_one_not_at_all():
    result, _ = probe(says("hunter2\x1b\n", *(f"{n} " for n in range(999))), question=PARIS)
    assert (result.excerpt[:13], len(result.excerpt)) == ("[removed] 0 1", 200)
    assert probe(says("Paris"), question=PARIS)[0].excerpt == ""


@pytest.mark.parametrize(
    ("answer", "flaw"),
    [
        ({"data": [{"embedding": [0.0123456789012345] * 8192}]}, None),
        ('{"data": [{"embedding": [0.1, NaN]}]}', OutputFlaw.DEGENERATE),
        ({"data": [{"embedding": [None, None]}]}, OutputFlaw.DEGENERATE),
        ({"data": [{"embedding": [0.0, 0.0]}]}, OutputFlaw.DEGENERATE),
        ((500, {"error": {"message": "json: unsupported value: NaN"}}), OutputFlaw.DEGENERATE),
    ],
)
def test_an_embedding_must_be_numbers_and_is_not_searched_for_the_expected_text(answer, flaw):
    result, _ = probe((404, ""), question=PARIS, **{EMBEDDINGS_PATH: answer})
    assert (result.outcome, result.path, result.flaw) == (ProbeOutcome.ANSWERED, EMBEDDINGS_PATH, flaw)
