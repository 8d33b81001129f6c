"""The places where an operation can be caught before MindSpore looks for its kernel."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, _c_expression, ops
from mindspore.mint.nn.layer import normalization
from mindspore.ops import auto_generate, functional_overload
from mindspore.ops.operations import _rl_inner_ops
from mindspore.train import amp

from boat_ms._mindspore.releases import GENERATOR_ADVANCES, _pynative_executor, jit_context

Place = tuple[Any, str]
#: ``run(primitive, arguments)``, with the arguments as a trace is told of them.
Run = Callable[[Any, Sequence[Any]], Any]

MintBatchNorm = normalization._BatchNorm
#: Gives the seed and offset for one of ``mint``'s random operations, and moves the generator on.
GENERATOR_STEP = (ms.Generator, "_step")
#: These start a block in which operations cast their arguments: `Cell.to_float`, and ``amp``.
AUTOCASTS = ((type(_pynative_executor), "set_mixed_precision_type"), (amp, "push_amp_strategy"))
_NO_KERNEL = re.compile(
    r"The kernel (\w+) unregistered|Create kernelmod for op (\w+) failed"
    r"|Unsupported op \[(\w+)\]|'(\w+)' is not supported on this device"
)


def on_ascend() -> bool:
    return bool(ms.get_context("device_target") == "Ascend")


def advance(original: Callable[..., Any], generator: Any, step: Any) -> Any:
    """`GENERATOR_STEP`, in any release."""
    if GENERATOR_ADVANCES or on_ascend():
        return original(generator, step)
    seed, offset = int(generator._seed), int(generator._offset)
    generator._offset.set_data(Tensor(offset + int(step)))
    return Tensor(seed), Tensor(offset)


def float32_for_bfloat16(argument: Any) -> Any:
    """For the arguments of `AUTOCASTS`."""
    kinds = _c_expression.MixedPrecisionType
    if isinstance(argument, kinds):
        return kinds.FP32 if argument == kinds.BF16 else argument
    return ms.float32 if argument is ms.bfloat16 else argument


def primitive(name: str) -> Any:
    """The class of the primitive of this name. None in a release that lacks it."""
    found = (getattr(module, name, None) for module in (auto_generate, ops, _rl_inner_ops))
    return next(filter(None, found), None)


def primitives(names: str) -> list[type]:
    """Those of these space-separated primitives that this release has."""
    return list(filter(None, map(primitive, names.split())))


def callables(names: str) -> list[type]:
    """The classes through which Python calls these primitives."""
    seconds = (getattr(_c_expression, f"{name}Prim_", None) for name in names.split())
    return [*primitives(names), *filter(None, seconds)]


@functools.cache
def argument_names(name: str) -> list[str]:
    return list(inspect.signature(primitive(name).__call__).parameters)[1:]


def overload(name: str) -> Place | None:
    """Where a ``mint`` function passes into C++, which chooses a primitive by the arguments."""
    attribute = f"_{name}_instance"
    return (functional_overload, attribute) if hasattr(functional_overload, attribute) else None


def launches(name: str) -> dict[Place, Callable[..., Any]]:
    """The calls that launch a primitive, each with a ``launch(run, *args)`` to take its place."""
    if (kind := primitive(name)) is None:
        return {}

    def by_name(run: Run, op: Any, args: Sequence[Any]) -> Any:
        result = run(op, args)
        if context := jit_context():
            context.prepare_op(name, result, *args)
        return result

    def by_primitive(run: Run, op: Any, args: Sequence[Any]) -> Any:
        result = run(op, args)
        return context.run_op(op, result, *args) if (context := jit_context()) else result

    found: dict[Place, Callable[..., Any]] = {}
    if second := getattr(_c_expression, f"{name}Prim_", None):  # takes its options as arguments
        found[second, "__call__"] = by_name
    if function := next((n for n in kind.__call__.__code__.co_names if "pyboost_" in n), None):
        found[inspect.getmodule(kind.__call__), function] = by_primitive
    else:
        found[kind, "__call__"] = lambda run, op, *args: by_primitive(run, op, args)
    return found


def missing_kernel(error: BaseException) -> str | None:
    """The operation that an error says has no kernel, if it says so."""
    found = _NO_KERNEL.search(str(error))
    return next(filter(None, found.groups())) if found else None


def takes_gradients() -> bool:
    return bool(_pynative_executor.grad_flag() and _pynative_executor.enable_grad())


class _Given(ms._Function):
    @staticmethod
    def forward(ctx: Any, results: Callable[[], Any], pullback: Any, *inputs: Tensor) -> Any:
        ctx.pullback = pullback
        return tuple(results())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return (None, None, *ctx.pullback(cotangents))


def with_pullback(
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    pullback: Callable[[Sequence[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    """The results, as a step on the eager tape that leads back to the inputs."""
    taped = _Given.apply(lambda: results, pullback, *inputs)
    return [taped] if isinstance(taped, Tensor) else list(taped)
