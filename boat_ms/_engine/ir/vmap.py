"""vmap: gives a graph that was written for one task or sample a leading axis of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Op, fresh, make, rebuild, rewrite
from boat_ms._engine.ir.primitives.contraction import CONTRACT


def task_mean(x: Node) -> Node:
    return make(TASK_MEAN, (x,), (), x.shape, x.dtype)


#: The mean over tasks, which all tasks then share. On a shared value it does nothing.
TASK_MEAN = Op("task_mean", task_mean)


def _mean(x: Node) -> Node:
    if x.op is not CONTRACT:
        return p.mean(x, 0, keep=False)
    left, right, out = x.params  # the product sums over tasks too, and stores none of theirs
    return p.contract(x.args[0], x.args[1], left, right, out[1:]) / x.shape[0]


def batched(outputs: Sequence[Node], inputs: Mapping[Node, Node]) -> tuple[Node, ...]:
    """The outputs when these inputs gain a leading axis.

    A result has that axis only if it depends on one of them, so shared work is done once.
    """

    def rule(node: Node, args: Sequence[Node]) -> Node:
        stacked = [new for new, old in zip(args, node.args, strict=True) if new.ndim > old.ndim]
        if node.op is TASK_MEAN:
            return _mean(args[0]) if stacked else args[0]
        if not stacked:
            return rebuild(node, args)
        if node.op.batch is None and node.op.decompose is not None:
            formal = [fresh(arg) for arg in node.args]
            parts = node.op.decompose(*formal, *node.params)
            return batched([parts], dict(zip(formal, args, strict=True)))[0]
        if not node.op.mixed:
            tasks = stacked[0].shape[0]
            args = [p.broadcast(a, (tasks, *b.shape)) for a, b in zip(args, node.args, strict=True)]
        if node.op.batch is not None:
            return node.op.batch(node, *args)
        assert node.op.build is not None
        return node.op.build(*args, *node.params)

    return rewrite(outputs, inputs, rule)
