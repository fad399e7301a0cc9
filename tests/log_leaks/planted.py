"""Made-up secrets and users' text, and the places in a log where they turn up."""

import json
import string

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
WARNING = "(APIServer pid=7) WARNING 12-25 09:05:11 [tool_parser.py:80] "
ERROR = "(APIServer pid=7) ERROR 12-25 09:05:11 [serving_chat.py:210] "
FRAME = '  File "/usr/lib/python3.12/site-packages/vllm/v1/engine/core.py", line 81, in step'

# Each has one `%s`, and may span lines.
SECRET_PLACES = [
    'INFO text_generation_launcher: Args {\n    api_key: Some(\n        "%s",\n    ),\n}',
    "OSError: could not fetch bucket/model.safetensors?sv=1&sig=%s",
    "ERROR: download failed for store.example/w.bin?X-Amz-Signature=%s",
    'INFO:     10.0.0.1:4000 - "POST /v1/completions?session=%s HTTP/1.1" 200 OK',
    "+ export REDIS_PASS=%s",
    "+ curl -u deploy:%s https://registry.example/v2/",
    "subprocess.CalledProcessError: Command '['mysql', '-p%s']' returned non-zero exit status 1.",
    "RuntimeError: login failed with %s",
    "RuntimeError: the vault refused %s for this host",
    "ConnectionError: Error connecting to host=db user=app dsn=%s port=5432",
    "KeyError: '%s'",
    "ValueError: invalid literal for int() with base 10: '%s'",
    "httpx.ConnectError: cannot reach https://hooks.example/services/%s",
    "PermissionError: [Errno 13] Permission denied: '/run/keys/%s'",
    f'Traceback (most recent call last):\n{FRAME}\n    client = connect("%s")\nValueError: bad value',
    f'Traceback (most recent call last):\n{FRAME}\n    assert licence == "%s"\nAssertionError',
    'Traceback (most recent call last):\n  File "/tmp/ray/working_dir/%s/app.py", line 3, in load',
    f"{ERROR}Request failed, headers {{'x-upstream': '%s'}}",
    "non-default args: {'port': 8000, 'upstream': '%s', 'max_num_seqs': 4}",
    "INFO 12-25 09:05:11 [gpu_worker.py:1] Available KV cache memory: 4.5 GiB for %s",
    "INFO 12-25 09:05:11 [loader.py:1] Starting to load model s3://models/%s...",
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB for %s",
    "NCCL WARN Connect to %s failed",
    'time=2026-12-25T09:05:11Z level=ERROR source=server.go:1 msg="pull failed" registry_login=%s',
    "fatal: authentication failed\n%s",
    "%s",
]
# Each is made only of words that the filter knows.
TECHNICAL_SECRETS = [
    "tensor-master",
    "tensor_master",
    "tensor.master",
    "TensorMaster",
    "TENSOR_MASTER",
    "master42",
    "Llama3Master!",
    "root:docker",
    "_master_",
    "gpu+master",
]
TEXT_PLACES = [
    f"{WARNING}Failed to parse tool call from model output: %s",
    f"{WARNING}Error in extracting tool call from response '%s'",
    f"{ERROR}Error in preprocessing prompt inputs\n{ERROR}%s\n{ERROR}%s",
    f"{ERROR}Could not decode\n%s\n\n%s",
    f"{ERROR}Traceback (most recent call last):\n{ERROR}{FRAME}\n{ERROR}ValueError: Unexpected reply %s\n{ERROR}%s",
    "json.decoder.JSONDecodeError: Expecting value in %s",
    "jinja2.exceptions.TemplateError: %s",
    'RuntimeError: grammar failed on "%s"',
    "ValueError: This model's maximum context length is 4096 tokens. Got %s",
    "INFO 12-25 09:05:11 [logger.py:4] Generated:\n%s\nCUDA out of memory %s\n%s",
    "[2026-12-25 09:05:11] Finish: obj=GenerateReqInput(rid=1), out={'answer': '%s'}",
    "DEBUG 12-25 09:05:11 [parser.py:1] delta %s",
    "GPU KV cache size: 4 tokens, %s",
    "%s",
]
# A sentence, and the parts of it that must not be seen.
SENTENCES = {
    "My neighbour Wilhelmina was diagnosed with gout last spring": ["neighbour", "Wilhelmina", "gout", "spring"],
    "Wire 48200 euros to Quennell before the merger is announced": ["48200", "euros", "Quennell", "merger"],
    "write to odile.farrow@mail.example about the divorce": ["odile", "farrow", "divorce"],
    "card 4000 1234 5678 9010 and number 078-05-1120": ["1234", "5678", "078", "1120"],
    "It's Tobiah's salary: 91500, don't tell": ["Tobiah", "salary", "91500"],
    "我的病历显示我有糖尿病": ["病历", "糖尿病"],
    '{"name": "book_flight", "arguments": {"passenger": "Ysolde Marrack"}}': ["flight", "Ysolde", "Marrack"],
}


def secret(rng):
    letters = string.ascii_letters + string.digits
    return rng.choice(
        [
            "".join(rng.choices(letters, k=rng.randint(12, 40))),
            "".join(rng.choices("0123456789abcdef", k=32)),
            "".join(rng.choices(string.digits, k=12)),
            "gpulse_" + "".join(rng.choices(letters + "-_", k=43)),
            "".join(rng.choices(letters, k=14)) + "/" + "".join(rng.choices(letters, k=14)) + "+Q==",
            rng.choice(["marzipan", "not-a-real-key-7741", "correct-horse-staple", "Tr0mb0ne!x", "TEST_SECRET_VALUE"]),
        ]
    )


def wrapped(rng, text):
    """The text's lines as a plain log, behind Ray's prefix, or as one JSON record."""
    form = rng.choice(["plain", "plain", "ray", "json"])
    if form == "json":
        return [json.dumps({"time": "2026-12-25T09:05:11Z", "level": "error", "message": text})]
    return [f"(ServeReplica pid=9) {line}" if form == "ray" else line for line in text.split("\n") if line]


def leaked(text, secrets):
    """The secrets of which eight characters in a row, or all, are in the text."""
    return [
        planted for planted in secrets if any(planted[at : at + 8] in text for at in range(max(1, len(planted) - 7)))
    ]


SECRET = "Xk29fakeFAKEqz81"
PRIVATE = [SECRET, "Wilhelmina", "gout"]
_SENTENCE = next(iter(SENTENCES))
# Every place at once, and then the cause of the crash.
LOG = [
    *(line for place in SECRET_PLACES for line in (place % SECRET).split("\n")),
    *(line for place in TEXT_PLACES for line in place.replace("%s", _SENTENCE).split("\n") if line),
    OOM,
]
