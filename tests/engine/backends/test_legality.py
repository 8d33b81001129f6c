"""Every kernel that is chosen for a device is one that MindSpore documents for it, so used."""

import functools
import operator
import re
from dataclasses import dataclass

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from support import method_rules
from support.layers import Traced
from support.operations import ACTIVATIONS, OPERATIONS, case
from support.windows import window_case

from boat_ms import methods
from boat_ms._cli.doctor.matrix import LAYERS
from boat_ms._cli.doctor.trial import Trial
from boat_ms._engine import backends
from boat_ms._engine.backends import Executable, Interpreter, Native
from boat_ms._engine.ir import vmap
from boat_ms._engine.ir.graph import HALVES, Program, placeholder
from boat_ms._mindspore import compiler

DEVICES = ["Ascend", "GPU"]
#: These have no page, as users do not call them. Each is as portable as the one that it serves.
SERVES = {
    "ReluGrad": "ReLU",
    "GatherDGradV2": "GatherD",
    "AvgPoolGrad": "AvgPool",
    "Conv2DBackpropFilter": "Conv2D",
}
#: These have their page under the function that calls them.
PAGES = {"DivMod": "ops.div", "SortExt": "mint.sort", "Slice": "ops.narrow"}

REAL = ("float16", "float32")
NUMBER = (*REAL, "int32", "int64")
#: The types that the first operand may have on both devices, if they are not `REAL`.
TYPES = {
    kernel: types
    for kernels, types in {
        "Reshape Transpose BroadcastTo Concat Slice Gather Cast Equal": (
            *NUMBER,
            "bool",
            "uint8",
            "int8",
        ),
        "Add Sub Mul Maximum Minimum Greater GreaterEqual Sign Pow DivMod": NUMBER,
        "ReduceSum ReduceMax CumSum Argmax Sort SortExt GatherD GatherDGradV2": NUMBER,
        "BitwiseXor BitwiseAnd RightShift": ("int32", "int64"),
        "Select LogicalAnd LogicalOr LogicalNot": ("bool",),
        "MaxPoolWithIndices": ("float32",),
    }.items()
    for kernel in kernels.split()
}
#: On Ascend these also take bfloat16.
BFLOAT16 = "Transpose|BroadcastTo|Concat|Slice|Gather|(Batch)?MatMul|Conv2D.*"
RANKS = {"MatMul": 2, "BatchMatMul": 3, "Softmax": 2, "LogSoftmax": 2, "Sort": 2, "SortExt": 2}


@functools.cache
def page(kernel):
    """The kernel's documentation, and that of the function that it refers to."""
    kernel = SERVES.get(kernel, kernel)
    path = PAGES.get(kernel)
    text = (operator.attrgetter(path)(ms) if path else compiler.kind(kernel)).__doc__
    if link := re.search(r"Refer to\s+:func:`mindspore\.([\w.]+)`", text):
        text += operator.attrgetter(link[1])(ms).__doc__
    return " ".join(text.split())


def check(device, kernel, attributes, args, operands):
    (shape, dtype), *_ = operands
    assert device in re.search(r"Supported Platforms: ((``\w+`` ?)+)", page(kernel))[1]
    assert not re.search("(interface|API) is deprecated", page(kernel))
    assert all(len(shape) <= 7 and 0 not in shape for shape, _ in operands)
    if dtype.name == "bfloat16":
        assert kernel in ("Cast", "Reshape") or (
            device == "Ascend" and re.fullmatch(BFLOAT16, kernel)
        )
    else:
        assert dtype.name in TYPES.get(kernel, REAL)
    windowed = "Conv" in kernel or "Pool" in kernel
    assert len(shape) == (4 if windowed else RANKS.get(kernel, len(shape)))
    if kernel in ("Sort", "Softmax", "LogSoftmax", "SortExt"):
        assert (attributes or args[1:])[0] == -1
    if kernel.startswith("Conv") and device == "Ascend":
        outputs, groups = attributes[0], attributes[-1]
        assert groups == 1 or groups == outputs == shape[1]
    if kernel in ("MaxPoolWithArgmaxV2", "Sort"):  # on Ascend they round to float16
        assert device == "GPU"


def audit(program):
    """Checks the program's kernels for each device, and gives their names."""
    names = {device: set() for device in DEVICES}

    class Auditing(Native):
        def written(self, program):
            writer, results = super().written(program)
            for step in writer.instructions:
                if step.function in writer.kernels:  # else it is the user's own
                    kernel, attributes = writer.kernels[step.function]
                    operands = [writer.kinds[name] for name in writer.variables(step)]
                    try:
                        check(self.device, kernel, attributes, step.args, operands)
                    except AssertionError as error:
                        raise AssertionError((self.device, kernel, attributes, operands)) from error
                    names[self.device].add(kernel)
            return writer, results

    for device in DEVICES:
        Executable(program, Auditing(device=device))
    return names


@dataclass(frozen=True)
class Audited(Interpreter):
    def supports(self, node):
        return True

    def compile(self, program):
        audit(program)
        AUDITED.append(program)
        return Executable(program, Interpreter()).run


AUDITED = []


@pytest.fixture
def audited(monkeypatch):
    """Every program that runs from now on is audited, and there must be one."""
    monkeypatch.setattr(backends, "default", lambda compiled=True: Audited())
    AUDITED.clear()
    yield
    assert AUDITED


def audit_to_second_order(traced):
    directions = traced.directions()
    outputs = [traced.graph.output, *traced.slopes, *traced.hessian_product(directions)]
    return audit(traced.graph.program(outputs, *(node for node, _ in directions)))


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    trial = Trial(LAYERS[name])
    assert all(audit_to_second_order(Traced(trial.layer, trial.x)).values())


@pytest.mark.slow
@pytest.mark.parametrize("expression", [*ACTIVATIONS, *OPERATIONS])
def test_operations(expression):
    # The manual names these as the operations that need float64 on a device.
    double = re.search(r"%|//|frac|float64", expression)
    traced = Traced(*case(expression))
    try:
        audit_to_second_order(traced)
    except AssertionError as error:
        if not (double and "dtype('float64')" in str(error)):
            raise
        pytest.xfail("it needs float64 kernels, which MindSpore does not document for each device")


METHODS = "Unroll Forward CG Neumann MINRES Nystrom AmIGO SOBA FD IGA ALTO F2SA VSO VFO MESO PGDO"
METHODS += " GAFFO BoatGAFFO DM DI GDA PTT IAD"


@pytest.mark.parametrize("name", METHODS.split())
def test_methods(name, audited):
    outer = method_rules.build(
        getattr(methods, name)(), optimizer=nn.Adam if name == "DI" else None
    )
    outer.step(method_rules.TRAIN, method_rules.VAL)


@pytest.mark.parametrize("dtype", [np.float32, *HALVES], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_windows_over_tasks_in_each_precision(seed, dtype):
    inputs, outputs, _ = window_case(seed, dtype=dtype)
    tasks = {x: placeholder(("tasks", x.params), (2, *x.shape), x.dtype) for x in inputs}
    audit(Program(tuple(tasks.values()), vmap.batched(outputs, tasks)))


def test_a_convolutional_network_needs_no_gather():
    layers = nn.Conv2d(2, 3, 3, 2), nn.MaxPool2d(2, 2), nn.AvgPool2d(2, 1), nn.Softmax()
    traced = Traced(
        nn.SequentialCell(list(layers)), np.random.default_rng(0).random((2, 2, 12, 12))
    )
    own = {"Conv2D", "Conv2DTranspose", "Conv2DBackpropFilter", "AvgPool", "AvgPoolGrad", "Softmax"}
    for names in audit_to_second_order(traced).values():
        assert own <= names and any("MaxPool" in name for name in names) and "Gather" not in names


@pytest.mark.since(2, 10, "nothing is marked for removal yet")
@pytest.mark.parametrize("kernel", ["UnsortedSegmentSum", "FloorDiv", "SliceExt"])
def test_the_check_can_fail(kernel):
    with pytest.raises(AssertionError):
        check("GPU", kernel, (), (), [((2,), np.dtype("float32"))])
