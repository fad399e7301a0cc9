import pytest

from endpoints.discovery.unwatched import discoveries
from endpoints.snapshot_loader import load_snapshot
from gpulse.core.runtime.machine import boot_id
from gpulse.protocol.report import Route
from tests.support.rig import gpu, process


def gpus_of(rig, name="chat"):
    return [card.uuid for card in rig.view(name).gpus]


def on_cards(node, *engines, first=0):
    node.gpus = [gpu(f"GPU-{first + index}", [process(70, engine)]) for index, engine in enumerate(engines)]


def containers(node, published=(None, None), models=("org/model", "org/model")):
    """Two that both listen on 8000."""
    engines = []
    for index, (port, model) in enumerate(zip(published, models, strict=True)):
        routes = ([Route(port=port)] if port else []) + [Route(host=f"172.17.0.{index + 2}", port=8000)]
        engines.append(node.launch(own_network=True, routes=routes, model=model, age=3600 + index / 4))
    on_cards(node, *engines)
    return engines


@pytest.mark.parametrize(
    ("url", "resolves_to"),
    [("gpu-1:8000", []), ("gpu-1.example.org:8000", []), ("192.0.2.7:8000", []), ("alias:8000", ["192.0.2.7"])],
)
def test_an_address_is_traced_to_its_node_and_its_port_to_the_engine(rig, url, resolves_to):
    node, other = rig.node(addresses=["192.0.2.7"]), rig.node("gpu-2", addresses=["192.0.2.8"])
    on_cards(node, node.launch(port=8001), node.launch(port=8000))
    on_cards(other, other.launch(), first=5)
    rig.endpoint(url=url).addresses = resolves_to
    rig.run(10)
    assert gpus_of(rig) == ["GPU-1"]


def test_loopback_means_the_machine_that_the_prober_runs_on(rig):
    remote, here = rig.node(boot_id="another"), rig.node("here", boot_id=boot_id())
    on_cards(remote, remote.launch())
    on_cards(here, here.launch(), first=5)
    rig.endpoint(url="localhost:8000")
    rig.run(10)
    assert gpus_of(rig) == ["GPU-5"]


@pytest.mark.parametrize(("own_loopback", "url"), [(False, "http://127.0.0.1:8000"), (True, "http://here:8000")])
def test_a_server_in_a_container_does_not_offer_its_own_loopback_for_its_hosts_engine(rig, settings, own_loopback, url):
    settings.OWN_LOOPBACK = own_loopback
    here = rig.node("here", boot_id=boot_id())
    on_cards(here, here.launch())
    rig.run(10)
    assert [found.url for found in discoveries(load_snapshot(rig.now))] == [url]


@pytest.mark.parametrize("clue", ["published port", "start time", "model"])
def test_two_containers_that_both_listen_on_8000_are_told_apart(rig, clue):
    published = (8001, 8002) if clue == "published port" else (None, None)
    models = ("org/a", "org/b") if clue == "model" else ("org/model", "org/model")
    engines = containers(rig.node(), published, models)
    for name, port, engine in zip("ab", (8001, 8002), engines, strict=True):
        server = rig.endpoint(name, f"gpu-1:{port}")
        server.identity.models = [engine.model]
        if clue == "start time":
            server.metrics_fields = {"process_started_at": engine.started_at}
    rig.run(10)
    assert (gpus_of(rig, "a"), gpus_of(rig, "b")) == (["GPU-0"], ["GPU-1"])


def test_with_nothing_to_tell_two_containers_apart_neither_is_linked(rig):
    containers(rig.node())
    rig.endpoint(url="gpu-1:8000")
    rig.run(10)
    assert gpus_of(rig) == []


def test_a_pods_address_is_enough_but_another_hosts_docker_address_is_not(rig):
    node = rig.node(boot_id="another")
    hosts = ("198.51.100.9", "172.17.0.2")
    on_cards(node, *(node.launch(own_network=True, routes=[Route(host=host, port=8000)]) for host in hosts))
    rig.endpoint("pod", f"{hosts[0]}:8000"), rig.endpoint("docker", f"{hosts[1]}:8000")
    rig.run(10)
    assert (gpus_of(rig, "pod"), gpus_of(rig, "docker")) == (["GPU-0"], [])


def test_a_container_that_comes_back_with_a_new_address_is_starting(rig):
    node = rig.node()
    engine = node.launch(own_network=True, routes=[Route(host="172.17.0.2", port=8000)])
    server = rig.endpoint(url="gpu-1:9000")
    rig.run(10)
    node.end(engine), server.close_port()
    node.launch(own_network=True, routes=[Route(host="172.17.0.9", port=8000)], age=0, listening=False)
    rig.run(20)
    assert rig.state() == "starting"


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("vllm serve m", []),
        ("vllm serve m -tp 2", ["GPU-0", "GPU-1"]),
        ("CUDA_VISIBLE_DEVICES=1 vllm serve m", ["GPU-1"]),
    ],
)
def test_where_no_process_is_seen_the_settings_place_it_only_if_they_leave_no_doubt(rig, launch, expected):
    rig.node().gpus = [gpu("GPU-0"), gpu("GPU-1")]
    rig.endpoint(node="gpu-1", launch=launch)
    rig.run(10)
    assert gpus_of(rig) == expected


def test_a_server_that_nobody_watches_is_offered_at_an_address_that_reaches_it(rig):
    node = rig.node(addresses=["172.17.0.1", "2001:db8::7", "192.0.2.7"])
    node.launch(port=8000), node.launch(port=8001), node.launch(routes=[Route(host="127.0.0.1", port=8002)])
    rig.endpoint()
    rig.run(10)
    assert [found.url for found in discoveries(load_snapshot(rig.now))] == ["http://192.0.2.7:8001", None]
