from datetime import timedelta

import pytest
from django.db import IntegrityError, transaction
from django.utils import timezone

from fleet.models import Node
from gpulse.alerts.models import Incident
from gpulse.core.db import bulk
from gpulse.core.models import Block

pytestmark = pytest.mark.usefixtures("db")


def blocks(*rows):
    return [Block(series=series, step_ms=0, start_ms=2**45, data=data) for series, data in rows]


def stored():
    return [(series, bytes(data)) for series, data in Block.objects.order_by("pk").values_list("series", "data")]


def test_rows_are_inserted_in_one_statement_and_the_first_of_a_kind_stands(django_assert_num_queries):
    awkward = [('a",{%s}\\', bytes(range(256))), ("NULL", b""), ("é", b"x")]
    with django_assert_num_queries(1):
        bulk.insert_new(blocks(*awkward, ("é", b"again")))
    assert stored() == awkward


def test_an_update_writes_each_kind_of_field_and_only_those_named():
    now = timezone.now()
    first, second = nodes = [Node.objects.create(name=name, enrolled_at=now) for name in "ab"]
    stamp = first.row_version
    first.last_seen, first.interval, first.contested_gpus, first.awaits_name = (
        now,
        timedelta(seconds=2.5),
        {"x": "'"},
        True,
    )
    second.run_id = "not named"
    fields = ["last_seen", "interval", "contested_gpus", "awaits_name"]
    bulk.update(nodes, fields)
    assert list(Node.objects.values_list(*fields, "run_id")) == [
        (now, timedelta(seconds=2.5), {"x": "'"}, True, ""),
        (None, timedelta(seconds=10), {}, False, ""),
    ]
    assert Node.objects.get(name="a").row_version == first.row_version != stamp


def test_a_column_may_be_null_in_every_row():
    node = Node.objects.create(name="a", enrolled_at=timezone.now(), last_seen=timezone.now())
    node.last_seen = None
    bulk.update([node], ["last_seen"])
    assert Node.objects.get().last_seen is None


def test_a_text_column_may_be_null_in_every_row_or_in_some():
    now = timezone.now()
    rows = [Incident.objects.create(subject=name, node=name, began_at=now, opened_at=now) for name in "ab"]
    for names in ([None, None], [None, '"é"']):
        rows[0].node, rows[1].node = names
        bulk.update(rows, ["node"])
        assert list(Incident.objects.order_by("pk").values_list("node", flat=True)) == names


def test_a_refusal_is_djangos_own_error():
    bulk.insert_new(blocks(("a", b""), ("b", b"")))
    row = Block.objects.get(series="b")
    row.series = "a"
    with pytest.raises(IntegrityError), transaction.atomic():
        bulk.update([row], ["series"])


def test_only_the_given_rows_are_deleted():
    bulk.insert_new(blocks(("a", b""), ("b", b""), ("c", b"")))
    bulk.delete(Block, [])
    bulk.delete(Block, list(Block.objects.exclude(series="b").values_list("pk", flat=True)))
    assert stored() == [("b", b"")]


def test_an_upsert_overwrites_the_stored_row_and_adds_the_new_one():
    bulk.insert_new(blocks(("a", b"old")))
    bulk.upsert(blocks(("a", b"new"), ("b", b"added")), ["series", "step_ms", "start_ms"], "data")
    assert stored() == [("a", b"new"), ("b", b"added")]


def test_any_of_selects_by_any_text_and_by_more_ids_than_a_statement_has_parameters():
    names = ['a",{%s}\\', "NULL", "é"]
    bulk.insert_new(blocks(*((name, b"") for name in [*names, "other"])))
    ids = list(Block.objects.filter(series__in=names).values_list("pk", flat=True))
    for condition, expected in (
        (bulk.AnyOf("series", names), names),
        (bulk.AnyOf("pk", [*range(-70_000, 0), *ids]), names),
        (bulk.AnyOf("series", []), []),
        (bulk.AnyOf("pk", []), []),
    ):
        rows = Block.objects.filter(condition).order_by("pk").values_list("series")
        assert list(rows) == bulk.read(rows) == [(name,) for name in expected]
