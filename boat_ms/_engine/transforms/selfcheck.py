"""Compares a traced loss with eager execution and with finite differences.

Everything here runs the generated kernels one by one, so it compiles nothing.
"""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from mindspore import Tensor, ops

from boat_ms._engine.backends import Executable
from boat_ms._engine.backends.native.backend import Native
from boat_ms._engine.frontend import eager
from boat_ms._engine.frontend.batch import FlatBatch, copied
from boat_ms._engine.frontend.foreign import REMEDIES
from boat_ms._engine.frontend.noise import Noise
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.trace import Graph, Trace, UserFunction
from boat_ms._engine.frontend.tracer import Tracer
from boat_ms._engine.ir import autodiff, foreign, passes
from boat_ms._engine.ir.graph import Node, Program, ordered, placeholder, rebuild, rewrite
from boat_ms._support import tree
from boat_ms.errors import BoatError, SelfCheckError

# Rounding can put one point on the other side of a kink. A real fault shows at all of them.
_POINTS = 3
_KEY = (0,)
_OFF = "To run without the self-check, pass `check=False` to the InnerOptimizer."
_BLOCK = 1 << 18

Arrays = Sequence[np.ndarray]


class FrozenError(SelfCheckError):
    """Two runs of a loss computed different functions."""


def _runner(
    program: Program, as_eager: bool = False
) -> Callable[[Sequence[Tensor]], list[np.ndarray]]:
    run = Executable(program, Native(compiled=False, as_eager=as_eager))
    return lambda args: [tensor.asnumpy() for tensor in run(args)]


def _run(program: Program, args: Sequence[Tensor]) -> list[np.ndarray]:
    return _runner(program, as_eager=True)(args)


def _distances(ours: Arrays, theirs: Arrays | None = None) -> np.ndarray:
    """The norm of each difference, or of each array. Blocks keep large temporaries away."""
    found = np.zeros(len(ours))
    with np.errstate(all="ignore"):
        for i, array in enumerate(ours):
            a, b = array.ravel(), None if theirs is None else theirs[i].ravel()
            for start in range(0, a.size, _BLOCK):
                block = a[start : start + _BLOCK].astype(float)
                block -= 0 if b is None else b[start : start + _BLOCK]
                found[i] += np.einsum("i,i", block, block)
    return np.sqrt(found)


def _excess(ours: Arrays, theirs: Arrays, tolerance: float) -> np.ndarray:
    """How far each array is beyond its tolerance. Its own size counts, so a small one is seen."""
    sizes = _distances(theirs)
    if not np.isfinite(sizes).all():
        return np.zeros(len(sizes))  # nothing can be said
    allowed = tolerance * (sizes + 1e-3 * math.hypot(*sizes))
    return np.nan_to_num(_distances(ours, theirs), nan=np.inf, posinf=np.inf) - allowed


def _apart(ours: Arrays, theirs: Arrays, tolerance: float) -> bool:
    return bool((_excess(ours, theirs, tolerance) > 1e-5).any())


def _tolerance(graph: Graph) -> float:
    halved = any(node.dtype == np.float16 for node in passes.every_node(graph.outputs))
    return 3e-2 if halved else 2e-3


def _uniform(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Numbers in [0, 1). A long array repeats them with an odd period, which is much faster."""
    return np.resize(random.random(min(math.prod(shape), 65521), np.float32), shape)


def _nearby(
    tensor: Tensor, random: np.random.Generator, parameter: bool, reach: float = 0.1
) -> Tensor:
    """Other values that keep signs and ranges, so that they suit the loss as well as these."""
    values = tensor.asnumpy()
    if values.dtype.kind != "f":
        return Tensor(np.roll(values, 1, 0) if values.ndim else values.copy())
    if not values.size:
        return tensor
    moved = _uniform(values.shape, random).astype(values.dtype, copy=False)
    moved *= -reach
    moved += 1
    zero = (values == 0) & parameter
    filling = (1 - moved[zero]) / 2
    moved *= values
    moved[zero] = filling
    return Tensor.from_numpy(moved)


def _other_data(trace: Trace, data: Sequence[Tensor], random: np.random.Generator) -> list[Tensor]:
    """What the loss read on the host stays."""
    pairs = zip(data, trace.graph.others, strict=False)
    return [t if node in trace.reads else _nearby(t, random, False) for t, node in pairs]


@contextlib.contextmanager
def _elsewhere(f: UserFunction, random: np.random.Generator, reach: float = 0.1) -> Iterator[None]:
    """Move the parameters a little."""
    with contextlib.ExitStack() as stack:
        for q in f.parameters:  # one at a time, so that only the old values are held
            stack.callback(ops.assign, q, q * 1)
            ops.assign(q, _nearby(q, random, True, reach))
        yield


def _arguments(f: UserFunction, trace: Trace, data: Sequence[Tensor]) -> list[Tensor]:
    noise = Noise(_KEY)
    drawn = [noise.draw(*draw) for draw in trace.draws]
    return [*f.parameters, *data, *trace.captured, *drawn]


def same(first: Trace, second: Trace) -> bool:
    """Whether two runs computed the same function."""
    return first.graph == second.graph and all(
        a is b or np.array_equal(a.asnumpy(), b.asnumpy(), equal_nan=True)
        for a, b in zip(first.captured, second.captured, strict=True)
    )


def frozen_error(f: UserFunction, when: str) -> SelfCheckError:
    return FrozenError(
        f"{f.name.capitalize()} computed something else {when}, so its compiled form has frozen a "
        "Python value: NumPy or Python randomness, a counter, or a value taken from a Tensor.\n"
        "Put that value in the batch as a float or a Tensor, and draw random numbers with `ops`. "
        "After a deliberate change, call `outer.recompile()`."
    )


def first_order(f: UserFunction, trace: Trace, parts: FlatBatch, data: list[Tensor]) -> Trace:
    """Check the value and the gradient, and that the graph holds beyond the traced point."""
    if trace.moving and not same(trace, f.trace_copy(parts, data)[0]):
        raise frozen_error(f, "on a second run")
    problem, expected = None, None if trace.moving else trace
    for seed in range(_POINTS):
        random = np.random.default_rng(seed)
        try:
            with _elsewhere(f, random):
                problem = _compare(f, expected, parts, _other_data(trace, data, random))
        except BoatError:
            raise
        except Exception:
            # The loss accepts the real point only, as a Cholesky factor or an assertion may.
            problem = _compare(f, expected, parts, data)
        if problem is None:
            return f.trace_copy(parts, data)[0]
    raise SelfCheckError(f"In {f.name}, {problem}\n{_OFF}")


def _compare(
    f: UserFunction, expected: Trace | None, parts: FlatBatch, data: list[Tensor]
) -> str | None:
    trace, tracer, result = f.trace_copy(parts, data, _KEY)
    if expected is not None and not same(expected, trace):
        raise frozen_error(f, "on a second run")
    eager_value = np.concatenate([x.asnumpy().ravel() for x in tree.leaves(result, Tensor)])
    replaced = tracer.box.replaced
    tracer.history.clear()  # it holds every intermediate result
    del tracer, result
    gc.collect(1)
    graph, args = trace.graph, _arguments(f, trace, data)
    tolerance, wrt = _tolerance(graph), graph.parameters
    value, *grads = _run(graph.program([graph.output, *autodiff.gradient(graph.output, wrt)]), args)
    if _apart([value], [eager_value], tolerance):
        culprit = _first_wrong(graph, f.trace_copy(parts, data, _KEY)[1], args, tolerance)
        return f"the compiled value differs from the eager one{culprit}.\n{REMEDIES}"
    if replaced:
        with contextlib.suppress(RuntimeError), Sandbox(_KEY, f.batch_norm, replace=False).active():
            if _apart([value], [f.run(parts.rebuilt(copied(data))).asnumpy()], tolerance):
                return "a registered replacement gives another value than its layer. Correct it."
    for node in ordered([graph.output]):
        if node.op is foreign.BPROP and not node.params[0].opaque:
            honest = _without(node.params[0], graph.output)
            if _apart(grads, _run(graph.program(autodiff.gradient(honest, wrt)), args), tolerance):
                return (
                    f"{node.params[0].label} is not the derivative of its construct. Correct it; "
                    "or, for a deliberate surrogate, write it with `ops.stop_gradient`."
                )

    def eager_gradient() -> list[np.ndarray]:
        _, grads = eager.value_and_gradients(f, parts.rebuilt(copied(data)), _KEY)
        return [g.asnumpy() for g in grads]

    try:
        theirs = eager_gradient()
    except RuntimeError:  # MindSpore lacks a backward kernel that we do not need
        return None
    excess = _excess(grads, theirs, tolerance)
    if (excess > 0).any():
        # A deep network amplifies rounding. Measure by how much, with a move of about that size.
        with _elsewhere(f, np.random.default_rng(0), 1e-5):
            excess -= 4 * _distances(eager_gradient(), theirs)
    if (excess > 0).any():
        name = f.parameters[int(np.nanargmax(excess))].name
        return (
            f"the compiled gradient differs from MindSpore's eager one, most for {name!r}. Look "
            f"for an in-place operation.\n{REMEDIES}"
        )
    return None


def _without(bprop: foreign.Bprop, output: Node) -> Node:
    def rule(node: Node, args: Sequence[Node]) -> Node:
        return (
            args[0] if node.op is foreign.BPROP and node.params[0] == bprop else rebuild(node, args)
        )

    return rewrite([output], {}, rule)[0]


def _first_wrong(graph: Graph, tracer: Tracer, args: list[Tensor], tolerance: float) -> str:
    live = set(ordered([graph.output]))
    steps = [step for step in tracer.history if step[0] in live]
    values = _run(graph.program([node for node, _, _ in steps]), args) if steps else []
    for value, (_, tensor, label) in zip(values, steps, strict=True):
        if _apart([value], [tensor.asnumpy()], tolerance):
            return f", first at {label}"
    return ""


def second_order(
    f: UserFunction, trace: Trace, data: Sequence[Tensor], places: Sequence[int]
) -> None:
    """Check second derivatives against central differences along the parameters in ``places``."""
    graph = trace.graph
    along = [graph.parameters[i] for i in places]
    wrt = graph.parameters
    direction = [placeholder(("direction", i), node.shape) for i, node in enumerate(along)]
    products = autodiff.backward(autodiff.gradient(graph.output, along), direction, wrt)
    smooth = autodiff.varying(ordered([graph.output]), along)
    if any(node.op is foreign.FOREIGN for node in smooth):
        return  # its kinks cannot be held still; `foreign` checks each such derivative itself
    step = placeholder("step", ())
    moved = {node: node + step * d for node, d in zip(along, direction, strict=True)}
    # Pinned before it is differentiated, so that a rule that drops a term is not pinned with it.
    slopes = autodiff.gradient(autodiff.pinned([graph.output], moved)[0], wrt)
    claim = _runner(graph.program(products, *direction))
    gradient = _runner(graph.program(slopes, *direction, step))
    for seed in range(_POINTS):
        random = np.random.default_rng(seed)
        args = _arguments(f, trace, _other_data(trace, data, random))
        # Zeros hide a wrong rule, and give the direction no scale.
        for i, q in enumerate(args[: len(wrt)]):
            args[i] = _nearby(q, random, True) if seed or not q.asnumpy().all() else q
        args += [_direction(q, random) for q in (args[i] for i in places)]
        excess = _curvature_excess(claim, gradient, args, 5 * _tolerance(graph))
        if not (excess > 0).any():
            return
    name = f.parameters[int(np.nanargmax(excess))].name
    raise SelfCheckError(
        f"The second derivatives of {f.name} disagree with finite differences of its gradient, "
        f"most for {name!r}.\n{REMEDIES}\n{_OFF}"
    )


def _curvature_excess(
    claim: Callable[..., Arrays],
    gradient: Callable[..., Arrays],
    args: list[Tensor],
    tolerance: float,
) -> np.ndarray:
    """How far each product is from its best estimate, beyond what the estimates differ by."""
    best = spread = np.full(1, np.inf)
    ours, before = None, None
    for size in 1e-2, 1e-3, 1e-4:
        change = list(gradient([*args, Tensor(np.float32(size))]))
        rounding = 2e-7 * _distances(change) / 1e-2
        for part, low in zip(change, gradient([*args, Tensor(np.float32(-size))]), strict=True):
            with np.errstate(all="ignore"):
                part -= low
                part /= 2 * size
        low = part  # lets go of the last array
        ours = ours or claim(args)
        best = np.minimum(best, _excess(ours, change, tolerance) - rounding)
        if not (best > 0).any():
            return best
        if before is not None:
            spread = np.minimum(spread, _distances(change, before))
        before = change
    return np.asarray(best - 3 * spread)


def _direction(tensor: Tensor, random: np.random.Generator) -> Tensor:
    """Random, and in proportion to each entry."""
    values = tensor.asnumpy()
    direction = _uniform(values.shape, random)
    direction -= 0.5
    direction *= values
    return Tensor.from_numpy(direction) if values.size else tensor


def executable(program: Program, run: Executable, args: object, tasks: object, name: str) -> None:
    pass
