import gc
import weakref
from datetime import timedelta

import pytest
from django.db import transaction

from endpoints.snapshot_loader import load_snapshot
from fleet.cached_rows import nodes_with_gpus
from fleet.ingest.inventory import forget_missing_gpus
from fleet.models import Node
from gpulse.core.db import bulk
from gpulse.core.db.row_cache import RowCache
from tests.support.rig import gpu


def by_save(row):
    row.enrolled_from = "there"
    row.save(update_fields=["enrolled_from"])


def by_update(row):
    Node.objects.filter(pk=row.pk).update(enrolled_from="there")


def in_bulk(row):
    row.enrolled_from = "there"
    bulk.update([row], ["enrolled_from"])


@pytest.fixture(params=[False, True], ids=["busy", "steady"])
def cache(request, rig):
    rig.node("b"), rig.node("a")
    return RowCache(Node, lambda node: node.name, is_steady=request.param)


@pytest.mark.parametrize("write", [by_save, by_update, in_bulk])
def test_only_a_row_that_was_written_is_loaded_again(cache, write, django_assert_num_queries):
    a, b = cache.read().values()
    with django_assert_num_queries(1):
        assert [row.name for row in cache.read().values()] == ["a", "b"]
    write(Node.objects.get(name="b"))
    same, other = cache.read().values()
    assert same is a
    assert (b.enrolled_from, other.enrolled_from) == ("", "there")


def test_rows_come_and_go(cache, rig):
    cache.read()
    Node.objects.filter(name="a").delete()
    rig.node("c")
    assert [row.name for row in cache.read().values()] == ["b", "c"]


def test_what_was_rolled_back_is_not_believed(cache):
    with transaction.atomic():
        by_update(Node.objects.get(name="a"))
        assert next(iter(cache.read().values())).enrolled_from == "there"
        transaction.set_rollback(True)
    assert next(iter(cache.read().values())).enrolled_from == ""


def test_a_writer_gets_copies_and_can_hand_them_back(cache, django_capture_on_commit_callbacks):
    shared, _ = cache.read().values()
    with django_capture_on_commit_callbacks(execute=True):
        [own] = cache.locked(Node.objects.filter(name="a"))
        in_bulk(own)
        cache.offer([own])
    assert shared.enrolled_from == ""
    assert next(iter(cache.read().values())) is own


def test_gpus_and_engines_follow_their_nodes_newest_report(rig):
    node = rig.node()
    node.launch()
    for percent in (10, 20):
        node.gpus = [gpu("GPU-1", utilization_percent=percent), gpu("GPU-0")]
        node.send()
        snapshot = load_snapshot(rig.now)
        assert [view.reading.utilization_percent for view in snapshot.nodes[0].known_gpus] == [0, percent]
        assert snapshot.engines[0].node is snapshot.nodes[0]
    node.gpus.pop()
    node.send()
    assert len(nodes_with_gpus()[0].known_gpus) == 2
    forget_missing_gpus(node.row)
    assert [card.uuid for card in nodes_with_gpus()[0].known_gpus] == ["GPU-1"]


def test_a_report_that_was_overtaken_is_freed_without_the_garbage_collector(rig):
    node = rig.node()
    node.gpus = [gpu()]
    node.send()
    gc.disable()
    try:
        old = weakref.ref(nodes_with_gpus()[0].known_gpus[0].node)
        rig.now += timedelta(seconds=10)
        node.send()
        nodes_with_gpus()
        assert old() is None
    finally:
        gc.enable()


def test_a_renamed_row_moves_to_its_new_place(cache):
    cache.read()
    Node.objects.filter(name="a").update(name="c")
    assert [row.name for row in cache.read().values()] == ["b", "c"]
