import pytest

from gpulse.clients.addresses import base_url, is_billed


@pytest.mark.parametrize(
    "typed",
    [
        "http://gpu-1:8000",
        "gpu-1:8000",
        "HTTP://GPU-1:8000/",
        "http://gpu-1:8000/v1/",
        "gpu-1:8000//v1/chat/completions",
    ],
)
def test_an_address_means_the_same_however_it_is_typed(typed):
    assert base_url(typed) == "http://gpu-1:8000"


def test_a_path_in_front_of_the_api_is_kept():
    assert base_url("https://[::1]/team/v1") == "https://[::1]/team"


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("ftp://gpu-1", "must start with http"),
        ("http://", "name a host"),
        ("gpu-1:80000", "host and port"),
        ("gpu-1:port", "host and port"),
        ("http://a<b", "host and port"),
        ("gpu 1", "no spaces"),
        ("http://me:hunter2@gpu-1", "give the key as api_key"),
        ("http://gpu-1?key=hunter2", "query string"),
    ],
)
def test_a_bad_address_is_explained_without_repeating_it(typed, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        base_url(typed)
    assert "hunter2" not in str(raised.value)


def test_only_runpods_own_domains_are_billed():
    assert all(
        map(is_billed, ["https://api.runpod.ai/v2/x/openai", "https://X.API.RunPod.ai.", "https://p.proxy.runpod.net"])
    )
    assert not any(map(is_billed, ["https://notrunpod.ai", "https://example.org/runpod.ai"]))
