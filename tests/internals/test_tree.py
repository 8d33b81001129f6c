"""Pytrees are rebuilt with their own types, whichever way that is done."""

import collections
import dataclasses

import pytest

from boat_ms._support import tree

Pair = collections.namedtuple("Pair", "left right")


@tree.container
@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    label: str = "box"


def nesting(a, b, c, d):
    return [Pair(a, None), {"k": (b, "text")}, collections.OrderedDict(z=Box([c]), a=d), ()]


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda like, values: tree.unflatten(like, values, int),
        lambda like, values: tree.builder(like, int)(iter(values)),
    ],
)
def test_leaves_are_replaced_in_order_and_the_rest_is_kept(rebuild):
    like = nesting(1, 2, 3, 4)
    assert tree.leaves(like, int) == [1, 2, 3, 4]
    assert repr(rebuild(like, [5, 6, 7, 8])) == repr(nesting(5, 6, 7, 8))
    assert like == nesting(1, 2, 3, 4)


def test_a_builder_s_results_share_no_container():
    build = tree.builder({"empty": [], "full": [0]}, int)
    first, second = build(iter([1])), build(iter([2]))
    first["empty"].append(3)
    assert second == {"empty": [], "full": [2]}
