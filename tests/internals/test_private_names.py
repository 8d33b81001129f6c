"""The private MindSpore names that tracing and compiling rest on. A failure means one moved."""

import importlib
import operator
import os
import threading

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

from boat_ms._mindspore import capture, compiler, releases, transforms

NAMES = [
    ("mindspore._c_expression", "TraceRecorder.get_instance"),
    ("mindspore._c_expression", "TraceRecorder.begin_graph"),
    ("mindspore._c_expression", "TraceRecorder.end_graph"),
    (releases.contexts.__name__, "set_jit_context"),
    (releases.contexts.__name__, "JitContext"),
    (releases.api.__name__, "_JitExecutor.compile"),
    (releases.api.__name__, "_pynative_executor.sync"),
    (releases.api.__name__, "_pynative_executor.clear_res"),
    ("mindspore.ops.auto_generate", "ReluGrad"),
    ("mindspore.common.recompute", "_RecomputeCell"),
    ("mindspore.ops.operations._inner_ops", "CellBackwardHook"),
    *(("mindspore", f"Tensor.{name}") for name in capture.HOST_READS),
]


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_the_name_exists(module, name):
    assert operator.attrgetter(name)(importlib.import_module(module)) is not None


def observed(function):
    seen = []
    with capture.observing(lambda name, op, args, result: seen.append((name, args, result))):
        result = function()
    return seen, result


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("Mul", lambda x: x * x),
        ("Tanh", ops.tanh),
        ("Exp", lambda x: x.exp()),
        ("Softplus", lambda x: ops.Softplus()(x)),
    ],
)
def test_an_operation_is_reported_once_with_its_own_tensors(name, function):
    x = Tensor([1.0, 2.0])
    seen, result = observed(lambda: function(x))
    assert [entry[0] for entry in seen] == [name]
    assert seen[0][1][0] is x
    assert seen[0][2] is result


def test_observing_ends_after_an_exception():
    with pytest.raises(ZeroDivisionError):
        observed(lambda: (Tensor([1.0]) * 2, 1 / 0))
    assert ms.jit(ops.square)(Tensor([3.0])).asnumpy() == 9


@pytest.mark.parametrize(
    "read",
    [float, int, bool, np.asarray, np.array]
    + [operator.methodcaller(name) for name in ("item", "tolist", "numpy", "asnumpy")],
)
def test_every_way_to_the_host_passes_a_listed_method(read):
    calls = []

    def note(original, *args, **kwargs):
        calls.append(original)
        return original(*args, **kwargs)

    x = Tensor([2.0]) * 1
    with capture.patched({(Tensor, name): note for name in capture.HOST_READS}):
        read(x)
    assert calls


def test_no_grad_blocks_are_seen():
    with ms._no_grad():
        assert not capture.gradients_on()
    assert capture.gradients_on()


@pytest.mark.parametrize("grad", [ms.grad, ms.value_and_grad, ops.GradOperation()])
def test_every_eager_gradient_passes_a_listed_method(grad):
    slope = grad(ops.square)
    refusals = {(op, "__call__"): lambda *args: 1 / 0 for op in transforms.GRADIENTS}
    with pytest.raises(ZeroDivisionError), capture.patched(refusals):
        slope(Tensor(1.0))


def test_a_patch_is_for_one_thread_and_one_block():
    class Base:
        def value(self):
            return 1

    class Child(Base):
        pass

    elsewhere = []
    with capture.patched({(Child, "value"): lambda original, self: original(self) + 1}):
        thread = threading.Thread(target=lambda: elsewhere.append(Child().value()))
        thread.start()
        thread.join()
        assert (Child().value(), elsewhere) == (2, [1])
    assert "value" not in vars(Child)


def test_members_are_a_cell_s_live_tables():
    cell = nn.Dense(2, 2)
    children, parameters, *_ = capture.members(cell)
    cell.extra = nn.ReLU()
    assert children["extra"] is cell.extra
    assert parameters["weight"] is cell.weight


def test_a_graph_takes_parameters_as_arguments():
    function = compiler.define(["a", "b"], ["return (mul(a, b),)"], {"mul": ops.Mul()})
    first, second = (Parameter(Tensor([value]), name="same") for value in (2.0, 5.0))
    graph = compiler.Graph(function, [first, first])
    for args, expected in ((first, second), 10), ((second, Tensor([3.0])), 15):
        (result,) = graph(*args)
        compiler.synchronize()
        assert result.asnumpy() == expected


def test_a_failed_probe_is_quiet_and_leaves_no_files(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    function = compiler.define(["a"], ["return f(a, a)"], {"f": ops.MatMul()})
    with pytest.raises((ValueError, RuntimeError)) as caught, compiler.probing():
        compiler.Graph(function, [ops.ones((2, 3))])
    assert "MatMul" in compiler.summary(caught.value)
    assert "\n" not in compiler.summary(caught.value)
    assert (os.listdir(), capfd.readouterr().err) == ([], "")


def test_primitives_are_found_by_name():
    x = Tensor([[1.0, -1.0]])
    assert compiler.primitive("ReluGrad")(x, x).asnumpy().tolist() == [[1, 0]]
    op = compiler.primitive_for("Softmax", (x, (0,)))
    assert op(*compiler.own_arguments(op, (x, (0,)))).asnumpy().tolist() == [[1, 1]]
    assert compiler.primitive_for("NoSuchOperation", ()) is None


def test_ms_jit_0_runs_decorated_functions_as_python():
    calls = []

    @ms.jit
    def double(x):
        calls.append(x)
        return x * 2

    with compiler.environment("MS_JIT", "0"):
        double(x := Tensor([1.0]))
    assert calls[0] is x
    assert "MS_JIT" not in os.environ
