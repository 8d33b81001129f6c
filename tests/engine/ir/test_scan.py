"""Scan and its rules, against the same loop written out."""

import numpy as np
import pytest
from support.graphs import assert_close, run

from boat_ms._engine import backends
from boat_ms._engine.ir import autodiff, passes, random, vmap
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import BOOL, FLOAT, INDEX, Program, fresh, placeholder
from boat_ms._engine.ir.primitives.contraction import CONTRACT
from boat_ms._engine.ir.scan import SCAN, row, scan

W, H, XS = INPUTS = placeholder("w", (3, 3)), placeholder("h", (2, 3)), placeholder("xs", (4, 2, 3))


def written_out(step, init, length, reverse=False):
    carry, rows = init, [None] * length
    for k in range(length)[:: -1 if reverse else 1]:
        carry, rows[k] = step(p.constant(k, INDEX), *carry)
    return carry, [p.stack(column) for column in zip(*rows, strict=True)]


def recurrent(loop, reverse=False):
    def step(k, h, count, fixed):
        new = p.tanh(p.matmul(h, W * W) + row(XS, k) * fixed) * (1 + p.cast(k, FLOAT) / 8)
        return [new, count + 1, fixed], [p.relu(new) * h, fixed]

    (h, count, _), (rows, fixed) = loop(
        step, [H, p.full((), 0, INDEX), p.sin(H)], 4, reverse=reverse
    )
    return p.total(h * p.cast(count, FLOAT), keep=False) + p.vdot(p.sin(rows), XS + fixed)


def nested(loop):
    def outer(i, h):
        (new,), _ = loop(lambda k, z: ([p.sin(p.matmul(z, W)) + row(XS, i) * h], []), [h], 3)
        return [new], []

    return p.vdot(loop(outer, [H], 4)[0][0], H)


def late(loop):
    """A derivative, or a task axis, reaches the last carry only after several iterations."""
    zero = p.zeros_like(H)
    (*_, c), _ = loop(lambda k, a, b, c: ([a + H, p.sin(a) + b, b * b + c], []), [zero] * 3, 4)
    return p.total(c, keep=False)


def thin(loop):
    """The weight's gradient is a sum of thin products, and of a term that is none."""
    w = p.reshape(p.concat([W, p.sin(W), W * W, p.cos(W)]), (6, 6))

    def step(k, h):
        z = p.matmul(p.tanh(p.matmul(h, w)), p.transpose(w, (1, 0))) + p.narrow(w * w, 0, 0, 2)
        return [p.sin(z / 3 + p.concat([row(XS, k)] * 2, 1))], []

    return p.total(loop(step, [p.concat([H, H * H], 1)], 4)[0][0], keep=False)


CASES = [recurrent, lambda loop: recurrent(loop, True), nested, late, thin]


def test_a_recurrent_weight_s_gradient_is_one_product_after_the_loop():
    slope = passes.pruned(autodiff.gradient(thin(scan), [W]))
    wide = [x for x in passes.every_node(slope) if x.op is CONTRACT and x.shape == (6, 6)]
    assert wide and all(x.args[0].shape[0] == 4 for x in wide)


def sample(nodes, seed=0):
    generator = np.random.default_rng(seed)
    return [0.5 * generator.standard_normal(node.shape, "f") for node in nodes]


def three_orders(value):
    slopes = autodiff.gradient(value, INPUTS)
    products = autodiff.backward(slopes, [p.cos(x) for x in INPUTS], INPUTS)
    return [value, *slopes, *products, *autodiff.backward(products, INPUTS, INPUTS)]


def assert_same(inputs, ours, theirs, compiled=False):
    values = sample(inputs)
    for a, b in zip(run(inputs, ours, values, compiled), run(inputs, theirs, values), strict=True):
        assert_close(*np.broadcast_arrays(a, b))


@pytest.mark.parametrize("case", CASES)
def test_three_orders_of_derivatives(case):
    assert_same(INPUTS, three_orders(case(scan)), three_orders(case(written_out)))


@pytest.mark.parametrize("mapped", INPUTS, ids=["constant", "carry", "rows"])
@pytest.mark.parametrize("case", CASES)
def test_vmap_of_a_gradient(case, mapped):
    wide = {mapped: fresh(mapped, 2)}
    pair = (vmap.batched(three_orders(case(loop))[:4], wide) for loop in (scan, written_out))
    assert_same([wide.get(x, x) for x in INPUTS], *pair)


def test_compiled_loops():
    pair = ([*three_orders(recurrent(loop))[:7], nested(loop)] for loop in (scan, written_out))
    assert_same(INPUTS, *pair, compiled=True)


def test_a_pinned_loop_stays_on_its_branches():
    moved = {H: fresh(H)}
    pair = (autodiff.pinned([recurrent(loop)], moved) for loop in (scan, written_out))
    assert_same([*INPUTS, moved[H]], *pair)


def loops_of(outputs):
    return [x.params[0] for x in passes.every_node(passes.pruned(outputs)) if x.op is SCAN]


def test_a_loop_stacks_only_what_is_read():
    (loop,) = loops_of([late(scan)])
    assert len(loop.body.outputs) == loop.carries == 3


def test_the_reverse_loop_reads_the_forward_products():
    _, back = loops_of(autodiff.gradient(recurrent(scan), [H]))
    assert sum(x.op is CONTRACT for x in passes.every_node(back.body.outputs)) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loop_ends_when_told_and_at_a_limit(compiled):
    def step(k, count, done):  # it goes on counting, to show where the loop ended
        return [count + 1, count >= 4], []

    x = placeholder("x", ())
    (count, _), _ = scan(step, [x, p.full((), False, BOOL)], 1000, until=1)
    _, (rows,) = scan(lambda k, z: ([z * 2], [z * 2]), [x + 1], 4, reverse=True)
    executable = backends.Executable(Program((x,), (count, rows)), backends.default(compiled))
    for limit, expected in (None, [5, [16, 8, 4, 2]]), (2, [2, [4, 2, 0, 0]]):
        found = executable.run([np.zeros((), "f")], limit)
        assert [backends.as_numpy(value).tolist() for value in found] == expected


@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_draws_what_numpy_draws(compiled):
    key, words, kinds = placeholder("key", (2,), INDEX), random.key(3), ["uniform", "normal"]
    drawn = random.draws(random.fold(key, 7), kinds=[(kind, (300, 1, 200)) for kind in kinds])
    uniform, normal = found = run([key], drawn, [words], compiled)
    for i, kind in enumerate(kinds):
        assert_close(found[i], random.draw(random.fold(words, 7), i, kind, (300, 1, 200)))
    moments = [uniform.mean(), 12 * uniform.var(), normal.mean(), normal.var()]
    np.testing.assert_allclose(moments, [0.5, 1, 0, 1], atol=0.02)
    other = random.draw(random.fold(words, 8), 0, "uniform", (60000,))
    rows = [uniform.ravel(), np.roll(uniform.ravel(), 1), normal.ravel(), other]
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(4), atol=0.02)
