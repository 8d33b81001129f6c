"""Computes large convolutions and loops by the engine while a function is traced or checked.

MindSpore's CPU kernels for them take up to a hundred times as long. A convolution is first held to
the stock kernel on two samples and a few channels; if they disagree, that runs after all. A loop is
held to its eager run by the self-check.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from boat_ms._engine.backends import Executable, as_numpy, as_tensor
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.frontend.lowering import Call, lower
from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir.graph import FLOAT, Program, Shape, placeholder
from boat_ms._mindspore import autograd

#: With fewer multiplications than about this, the stock kernel is as quick.
_LARGE = 2_000_000
_MOST_KERNELS = 1024


class _Sample:
    """Small operands, and the stock kernel's result on them."""

    def __init__(self, original: Original, op: Any, shapes: Sequence[Shape]) -> None:
        random = np.random.default_rng(0)
        self.operands = [random.standard_normal(shape, FLOAT) for shape in shapes]
        self.result = np.array(as_numpy(original(op, *map(as_tensor, self.operands))))
        #: For each graph that it was lowered to, whether that agrees.
        self.verdicts: dict[Program, bool] = {}


#: By an operation with its options, and the small shapes.
_samples: dict[str, _Sample] = {}


def interpret(program: Program, args: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """The results of a loop."""
    plain = all(node.dtype == FLOAT and node.size for node in program.outputs)
    if not plain or ms.get_context("device_target") != "CPU":
        return None
    return Executable(program, Interpreter())(args)


@substitutes(ops.Conv2D, ops.Conv3D)
def _convolve(box: Sandbox, original: Original, op: Any, x: Tensor, weight: Tensor) -> Tensor:
    plain = x.dtype == weight.dtype == ms.float32 and x.ndim == weight.ndim > 3
    large = box.quick and plain and x.size * weight.size >= _LARGE * x.shape[1]
    if not (large and x.size and ms.get_context("device_target") == "CPU"):
        return original(op, x, weight)
    with box.paused():
        shape = _checked_shape(original, op, x.shape, weight.shape)
        program = shape and _program(op, x.shape, weight.shape, shape)
        result = program and _run(program, x, weight)
    if result is None:
        return original(op, x, weight)
    box.report(op.name, op, (x, weight), result)
    return result


def _run(program: Program, x: Tensor, weight: Tensor) -> Tensor:
    forward, backward = _executables(program)
    return autograd.custom(lambda *args: forward(args)[0], lambda *args: backward(args), x, weight)


@functools.lru_cache(maxsize=_MOST_KERNELS)
def _executables(program: Program) -> tuple[Executable, Executable]:
    inputs, outputs = program
    parts = Program(inputs[:2], outputs[:1]), Program(inputs, outputs[1:])
    return Executable(parts[0], Interpreter()), Executable(parts[1], Interpreter())


def _program(op: Any, *shapes: Shape) -> Program | None:
    """From the operands and a cotangent to the result and the two gradients."""
    x, weight, seed = (placeholder(("operand", i), shape) for i, shape in enumerate(shapes))
    unused: Any = None
    (y,) = lower(
        Call(op.name, op, [(seed.shape, FLOAT)], unused, unused, unused, None), (x, weight)
    )
    if y is None:
        return None
    return Program((x, weight, seed), (y, *autodiff.backward([y], [seed], [x, weight])))


def _checked_shape(original: Original, op: Any, image: Shape, kernel: Shape) -> Shape | None:
    """The shape of the result, if the engine's small convolution agrees with the stock one."""
    groups, channels = op.attrs["group"], min(kernel[1], 3)
    if op.format not in ("NCHW", "NCDHW") or image[1] != groups * kernel[1]:
        return None
    small = (min(image[0], 2), groups * channels, *image[2:]), (kernel[0], channels, *kernel[2:])
    options = [op.attrs[name] for name in ("stride", "dilation", "pad_mode", "pad", "out_channel")]
    if (key := repr((op.name, op.attrs["kernel_size"], options, small))) not in _samples:
        if len(_samples) >= _MOST_KERNELS:
            _samples.clear()
        _samples[key] = _Sample(original, op, small)
    sample = _samples[key]
    if (program := _program(op, *small, sample.result.shape)) is None:
        return None
    if program not in sample.verdicts:
        sample.verdicts[program] = _agrees(program, sample.operands, sample.result)
    return (image[0], *sample.result.shape[1:]) if sample.verdicts[program] else None


def _agrees(program: Program, operands: Sequence[np.ndarray], y: np.ndarray) -> bool:
    forward, backward = _executables(program)
    seed = np.random.default_rng(1).standard_normal(y.shape, FLOAT)
    # The result is linear in each operand, so each gradient must be its adjoint.
    pairs = zip([y, *operands], [seed, *backward.run([*operands, seed])], strict=True)
    products = [np.vdot(a.astype(float), b) for a, b in pairs]
    error = max(np.linalg.norm(forward.run(operands)[0] - y), np.ptp(products))
    return bool(error <= 2e-5 * np.linalg.norm(y))
