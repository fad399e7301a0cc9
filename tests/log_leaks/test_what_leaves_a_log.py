import random

import pytest

from gpulse.common.redaction import mask_text
from gpulse.diagnosis.causes.base import LaunchStage
from gpulse.diagnosis.crash import explain_exit
from gpulse.diagnosis.launch import Launch, parse_command
from gpulse.diagnosis.launch_redaction import safe_launch
from gpulse.diagnosis.logs.analysis import diagnose_launch
from gpulse.diagnosis.logs.digest import LogDigest
from gpulse.diagnosis.logs.startup_lines import select_startup_line
from tests.diagnosis.samples import SAMPLES, SERVING, START, WRAPPER
from tests.log_leaks import planted
from tests.log_leaks.planted import (
    ERROR,
    FRAME,
    OOM,
    SECRET,
    SECRET_PLACES,
    SENTENCES,
    TECHNICAL_SECRETS,
    TEXT_PLACES,
    WARNING,
    leaked,
)


def last_lines(lines):
    digest = LogDigest(200)
    for line in lines:
        digest.add(line)
    return digest.lines(200, 48_000)


def sent(lines):
    """All that an agent sends of these lines, as start-up lines and at the exit."""
    return "\n".join([*filter(None, map(select_startup_line, lines)), *last_lines(lines)])


def cause_of(lines):
    crash = explain_exit(lines, was_ready=None, version=None, launch=Launch(), form=None)
    return crash and crash.finding.cause


@pytest.mark.parametrize("place", SECRET_PLACES)
def test_a_secret_does_not_leave_wherever_it_stands(place):
    assert leaked(sent((place % SECRET).split("\n")), [SECRET]) == []


@pytest.mark.parametrize("place", SECRET_PLACES)
def test_a_secret_made_of_technical_words_does_not_leave(place):
    assert [secret for secret in TECHNICAL_SECRETS if secret in sent((place % secret).split("\n"))] == []


@pytest.mark.parametrize(
    "place",
    [
        "RuntimeError: login failed with %s",
        "RuntimeError: authentication as default with %s was refused",
        "ConnectionError: invalid API key %s",
        "ConnectionError: Error connecting to host=db dsn=%s",
        "ValueError: bad option cache=%s",
        "ValueError: bad option cache='%s'",
        "PermissionError: [Errno 13] Permission denied: '/run/keys/%s'",
    ],
)
@pytest.mark.parametrize("secret", ["docker", "Master"])
def test_a_secret_of_one_known_word_does_not_leave_as_a_value_or_near_talk_of_credentials(place, secret):
    assert secret not in sent([place % secret])


@pytest.mark.parametrize("place", TEXT_PLACES)
def test_a_prompt_or_an_output_does_not_leave_quoted_or_not(place):
    for sentence, private in SENTENCES.items():
        assert leaked(sent(place.replace("%s", sentence).split("\n")), private) == []


@pytest.mark.parametrize("seed", range(10))
def test_nothing_planted_in_a_random_log_leaves_and_its_crash_is_still_explained(seed):
    rng = random.Random(seed)
    for _ in range(10):
        lines, private = [], []
        for _ in range(12):
            lines += rng.choice([START, SERVING, FRAME, ""]).splitlines()[: rng.randint(0, 6)]
            if rng.random() < 0.6:
                private.append(planted.secret(rng))
                lines += planted.wrapped(rng, rng.choice(SECRET_PLACES) % private[-1])
            else:
                sentence = rng.choice(list(SENTENCES))
                private += SENTENCES[sentence]
                lines += planted.wrapped(rng, rng.choice(TEXT_PLACES).replace("%s", sentence))
        lines.append(fatal := "RuntimeError: CUDA error: uncorrectable ECC error encountered")
        assert leaked(sent(lines), private) == []
        findings = diagnose_launch(last_lines(lines), LaunchStage.UNKNOWN, {}).findings
        assert any(finding.cause == "gpu-hardware-fault" and fatal in finding.evidence for finding in findings)


@pytest.mark.parametrize(
    ("text", "private"),
    [
        (f"{WARNING}Failed to parse the output: please stop the server now", "please"),
        (f"{ERROR}Failed to parse the output:\n{ERROR}the first job has failed", "first job"),
        (f'{WARNING}Bad model output: Sure.\n  File "/home/x/tax_plan.py", line 1, in hide_tax', "tax"),
        ("Quennell | CUDA out of memory |", "Quennell"),
        ("ValueError: cannot read 'please stop the server now'", "please"),
        ("ValueError: wrong password open", "open"),
        ("ValueError: rejected key 482913", "482913"),
        ("RuntimeError: login failed with 482913", "482913"),
        ("ValueError: wrong verification code 482913", "482913"),
        ("ValueError: rejected open-the-gate", "gate"),
        ("ValueError: rejected tensor/master", "master"),
        ("ConnectError: cannot reach https://hooks.example/services/master", "master"),
        ("ValueError: rejected root123", "root"),
        ("ValueError: rejected passcode\n4821", "4821"),
        ("ValueError: bad ids [9906, 11, 856, 836, 374, 8566, 13]", "8566"),
    ],
)
def test_text_and_secrets_made_only_of_known_words_or_digits_or_shaped_like_a_log_go_by_their_place(text, private):
    assert private not in sent(text.split("\n"))


@pytest.mark.parametrize("cause", SAMPLES)
def test_every_cause_of_the_catalogue_is_found_in_what_leaves(cause):
    for sample in SAMPLES[cause]:
        assert cause_of(last_lines(sample.splitlines())) == cause_of(sample.splitlines())


def test_an_unknown_error_keeps_its_frames_its_type_and_the_harmless_part_of_its_message():
    own_frame = '  File "/app/plugins/billing.py", line 12, in charge_tenant'
    lines = last_lines(
        [
            "Traceback (most recent call last):",
            FRAME,
            "    self.run()",
            own_frame,
            f'    ledger.open("{SECRET}")',
            f"plugins.LedgerError: the write lock for shard 3 was lost after 30 seconds: held by {SECRET}",
            WRAPPER,
        ]
    )
    error = "plugins.LedgerError: the write lock for shard 3 was lost after 30 seconds: held by [removed]"
    assert lines == ["Traceback (most recent call last):", FRAME, own_frame, error, WRAPPER]
    crash = explain_exit(lines, was_ready=False, version=None, launch=Launch(), form=None)
    assert (crash.finding.cause, crash.finding.evidence[0]) == ("unknown", error)


@pytest.mark.parametrize(
    "line",
    [
        "AttributeError: 'Glm4Config' object has no attribute 'rope_theta'",
        "TypeError: wrap_ledger() got an unexpected keyword argument 'tenant'",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4096x1024 and 2048x512)",
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling a kernel",
        "AssertionError: Tried to load weights of size torch.Size([151936, 896])",
        "ValueError: max_num_batched_tokens (2048) is smaller than max_model_len (4096) with enforce_eager=True",
        "RuntimeError: expected torch.bfloat16 on cuda:0 in load_weights() of linear.py",
        "RuntimeError: authentication failed with 401",
        "KeyError: ''",
        "OSError: [Errno 24] Too many open files",
        "panic: runtime error: index out of range [5] with length 3",
        "Fatal Python error: Segmentation fault",
        "the license server is unreachable, giving up",
    ],
)
def test_an_unknown_error_in_a_programs_own_words_leaves_whole(line):
    assert last_lines([line]) == [line]


def test_lines_that_diagnosis_does_not_read_stay_on_the_node():
    chatter = ["INFO 12-25 09:05:11 [launcher.py:1] Route: /health, Methods: GET"] * 9
    assert last_lines([*chatter, *[OOM] * 5]) == ["[...]", *[OOM] * 5]


@pytest.mark.parametrize(
    "template",
    [
        "bucket/m?sig=%s",
        "X-Amz-Signature=%s",
        "REDIS_PASS=%s",
        "curl -u me:%s host",
        "gpulse_%sAAAAAAAAAAAAAAAAAAAAAAAA",
    ],
)
def test_a_kept_flag_and_the_quotes_of_a_pasted_log_lose_these_too(template):
    value = template % SECRET
    launch = safe_launch(parse_command(f"vllm serve '{value}' --tokenizer '{value}'"))
    assert SECRET not in f"{mask_text(value)} {launch}"


@pytest.mark.parametrize("unit", ["'", '"a ', "a.", "Error: ", "1 ", "Killed", "/a", "--a", "key ", "A", "a=", "a-"])
def test_a_log_of_long_repetitive_lines_is_filtered_at_all(unit):
    assert last_lines([*["ValueError: " + unit * 4000] * 10, OOM])[-1] == OOM
