import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from mindspore.experimental import optim
from numpy.testing import assert_allclose, assert_array_equal

from boat_ms import op_utils
from boat_ms._engine.backends import Executable
from boat_ms._mindspore import autograd
from boat_ms._mindspore.affine import built_without_affine
from boat_ms.errors import BoatError, BoatRuntimeError, BoatTypeError, BoatValueError
from boat_ms.utils.op_utils import (
    average_grad,
    copy_parameter_from_list,
    grad_unused_zero,
    l2_reg,
    record_grad,
    require_model_grad,
    stop_grads,
    stop_model_grad,
    update_grads,
    update_tensor_grads,
)


def tensor(*values):
    return Tensor(np.array(values, np.float32))


def param(*values, **options):
    return Parameter(tensor(*values), name="same", **options)


def lists(tensors):
    return [t.asnumpy().tolist() for t in tensors]


def held(model):
    return lists(p.grad for p in model.trainable_params())


class Pair(nn.Cell):
    def __init__(self):
        super().__init__()
        self.a = Parameter(tensor(1, 2), name="a")
        self.b = Parameter(tensor(3, 4), name="b")

    def construct(self, x):
        return (self.a * self.a * self.b * x).sum()


class CompiledPair(Pair):
    @ms.jit
    def construct(self, x):
        return (self.a * self.a * self.b * x).sum()


def by_function(compute, inputs, grad_outputs=None):
    return grad_unused_zero(compute, inputs, grad_outputs)


def by_recording(compute, inputs, grad_outputs=None):
    with record_grad(*inputs):
        output = compute()
    return grad_unused_zero(output, inputs, grad_outputs)


open_tape = pytest.mark.since(2, 7, 1, "only ms.grad records")
FORMS = [by_function, pytest.param(by_recording, marks=open_tape)]
both_forms = pytest.mark.parametrize("grad", FORMS)


@pytest.fixture(autouse=True)
def recording_is_left_off():
    yield
    assert not autograd.is_recording()


class TestPrivateMindSporeNames:
    """A failure here means that MindSpore moved a name that boat_ms/_mindspore uses."""

    def test_batch_norm_keeps_its_arguments(self):
        assert built_without_affine(nn.BatchNorm2d(2, affine=False))
        assert not built_without_affine(nn.BatchNorm2d(2))

    @open_tape
    def test_the_flag_switches_the_tape(self):
        p = param(1)
        with autograd.recording():
            recorded = p * p
            with autograd.recording(False):
                paused = p * p
        assert [autograd.is_tracked(t) for t in (recorded, paused, p * p)] == [True, False, False]
        assert autograd.is_leaf(p) and not autograd.is_leaf(recorded)

    @open_tape
    def test_backward_gives_none_for_an_unused_input(self):
        p, q = param(3), param(1)
        with autograd.recording():
            y = p * p
        used, unused = autograd.backward([y], [tensor(1)], [p, q], keep=False)
        assert used.tolist() == [6] and unused is None

    @open_tape
    def test_positions_increase_across_ms_grad(self):
        before = autograd.present_position()
        ms.grad(ops.square)(tensor(1))
        assert autograd.present_position() > before


class TestGradients:
    @both_forms
    @pytest.mark.parametrize("seed", range(3))
    def test_a_network_matches_float64_numpy(self, grad, seed):
        rng = np.random.default_rng(seed)
        w, b, x, v = (rng.normal(size=s) for s in [(3, 4), (3,), (5, 4), (5, 3)])
        layer, data = nn.Dense(4, 3), Tensor(x, ms.float32)
        copy_parameter_from_list(layer, [w, b])
        found = grad(lambda: ops.sin(layer(data)), [layer.weight, layer.bias, data], v)
        back = v * np.cos(x @ w.T + b)
        for actual, expected in zip(found, [back.T @ x, back.sum(0), back @ w], strict=True):
            assert_allclose(actual.asnumpy(), expected, atol=1e-5)

    @both_forms
    def test_a_conv_net_matches_ms_grad(self, grad):
        net = nn.SequentialCell(
            nn.Conv2d(1, 2, 3),
            nn.BatchNorm2d(2),
            nn.ReLU(),
            nn.MaxPool2d(2, 2),
            nn.Flatten(),
            nn.Dense(8, 3),
            nn.LayerNorm((3,)),
        ).set_train()
        data = Tensor(np.random.default_rng(0).normal(size=(4, 1, 4, 4)), ms.float32)

        def loss():
            return ops.cross_entropy(net(data), Tensor([0, 1, 2, 0], ms.int32))

        params = net.trainable_params()
        for ours, stock in zip(grad(loss, params), ms.grad(loss, None, params)(), strict=True):
            assert_allclose(ours.asnumpy(), stock.asnumpy(), atol=1e-6)

    @both_forms
    def test_duplicate_names_repeats_and_unused_inputs(self, grad):
        p, q, unused, plain = param(1, 2), param(3, 4), param(1, 1, 1), tensor(7)
        found = grad(lambda: (p * q).sum(), [p, q, unused, plain, p])
        assert lists(found) == [[3, 4], [1, 2], [0, 0, 0], [0], [3, 4]]
        assert not hasattr(p, "grad")

    @both_forms
    def test_compiled_cell(self, grad):
        model = CompiledPair()
        assert lists(grad(lambda: model(tensor(1, 1)), [model.a, model.b])) == [[6, 16], [1, 4]]

    @both_forms
    def test_several_outputs(self, grad):
        p = param(1, 2)
        found = grad(lambda: (p * p, p.sum()), [p], [tensor(1, 10), Tensor(100.0)])
        assert lists(found) == [[102, 140]]
        with pytest.raises(BoatValueError, match="2 outputs"):
            grad(lambda: (p * p, p.sum()), [p])

    @both_forms
    def test_defaults_and_edges(self, grad):
        p, wide = param(1, 2), Tensor(np.array(3.0))
        assert lists(grad(lambda: p * p, [p])) == [[2, 4]]
        assert lists(grad(lambda: p, [p])) == [[1, 1]]
        assert grad(lambda: p * p, []) == []
        (found,) = grad(lambda: wide * wide, [wide])
        assert (found.dtype, found.shape, float(found)) == (ms.float64, (), 6)

    @both_forms
    def test_bad_arguments(self, grad):
        p = param(1, 2)
        with pytest.raises(BoatValueError, match="shape"):
            grad(lambda: p * p, [p], tensor(1))
        with pytest.raises(BoatValueError, match="2 entries"):
            grad(lambda: p * p, [p], [p, p])
        with pytest.raises(BoatTypeError, match="Int"):
            grad(lambda: p * p, [Tensor([1])])
        with pytest.raises(BoatTypeError, match="float"):
            grad(lambda: 1.0, [p])

    def test_how_a_function_is_called(self):
        x, y = tensor(2), tensor(3)
        assert lists(grad_unused_zero(lambda a, b: a * b, [x, y])) == [[3], [2]]
        assert lists(grad_unused_zero(lambda *both: both[0] * both[1], (x, y))) == [[3], [2]]
        assert lists(grad_unused_zero(lambda scale=y: scale * x, x)) == [[3]]
        assert lists(grad_unused_zero(ops.square, iter([x]))) == [[4]]
        assert lists(grad_unused_zero(Pair(), tensor(1, 1))) == [[3, 16]]
        assert lists(grad_unused_zero(lambda a: y * y, [x])) == [[0]]
        with pytest.raises(BoatTypeError, match="one argument for each"):
            grad_unused_zero(lambda a: a, [x, y])

    @pytest.mark.parametrize("kind", [Pair, CompiledPair])
    def test_a_function_of_frozen_parameters(self, kind):
        model, x = kind(), tensor(1, 1)
        model.a.requires_grad = False
        assert lists(grad_unused_zero(lambda: model(x), [model.b])) == [[1, 4]]
        assert lists(grad_unused_zero(lambda: model(x), [model.a, x])) == [[6, 16], [3, 16]]
        assert not model.a.requires_grad and not autograd.is_tracked(x)

    def test_each_batch_gets_its_own_gradient(self):
        layer = nn.Conv2d(1, 1, 1)
        for batch in (ops.ones((1, 1, 2, 2)) * k for k in (1, 2, 3)):
            (found,) = grad_unused_zero(lambda batch=batch: layer(batch).sum(), [layer.weight])
            assert float(found) == float(batch.sum())

    def test_a_batch_that_an_earlier_gradient_computed(self):
        layer, kept = nn.Conv2d(1, 1, 1), []
        for k in 1, 2, 3:
            ms.grad(lambda x, k=k: kept.append(ops.ones((1, 1, 2, 3)) * k) or x)(tensor(1))
            (found,) = grad_unused_zero(lambda: layer(kept[-1]).sum(), [layer.weight])
            assert float(found) == 6 * k

    def test_ms_grad_still_works_on_the_inputs(self):
        p = param(3)
        assert lists(grad_unused_zero(lambda: p * p, [p])) == [[6]]
        assert lists(ms.grad(lambda: p * p, None, [p])()) == [[6]]

    def test_a_function_that_raises_restores_everything(self):
        frozen = param(1, requires_grad=False)
        with pytest.raises(ZeroDivisionError):
            grad_unused_zero(lambda: 1 / 0, [frozen])
        assert not frozen.requires_grad

    @open_tape
    def test_a_tensor_that_ms_grad_has_seen(self):
        x = tensor(3)
        ms.grad(ops.square)(x)
        assert lists(grad_unused_zero(ops.square, [x])) == [[6]]
        assert lists(by_recording(lambda: x * x, [x])) == [[6]]
        assert ms.grad(ops.square)(x).tolist() == [6]

    @open_tape
    def test_intermediate_results_do_not_hide_what_is_behind_them(self):
        p = param(2)
        with record_grad():
            h = p * p
            k = 3 * h
            y = k + h + p
        assert lists(grad_unused_zero(y, [p, h, k, y])) == [[17], [4], [1], [1]]
        assert lists(grad_unused_zero([h, y], [h, p], [tensor(1)] * 2)) == [[5], [21]]


class TestRecording:
    def test_no_graph_is_an_error(self):
        p = param(1)
        loss = p * p
        for output in (loss, lambda: loss):
            with pytest.raises(BoatRuntimeError, match="record_grad"):
                grad_unused_zero(output, [p])

    @open_tape
    def test_an_input_that_was_not_followed_is_an_error_not_zero(self):
        model, p, x = Pair(), param(1, 1), tensor(1, 1)
        stop_model_grad(model)
        with record_grad():
            loss = model(x * p)
        for _ in ("still not followed", "followed too late"):
            for missed in (x, model.a):
                with pytest.raises(BoatRuntimeError, match=r"inputs\[1\] was not being recorded"):
                    grad_unused_zero(loss, [p, missed])
            require_model_grad(model)
            with record_grad(x):
                pass

    @both_forms
    def test_graph_mode_is_refused(self, grad):
        model = Pair()
        ms.set_context(mode=ms.GRAPH_MODE)
        try:
            with pytest.raises(BoatRuntimeError, match="PYNATIVE_MODE"):
                grad(lambda: model(tensor(1, 1)) + l2_reg([model.a]), [model.a])
        finally:
            ms.set_context(mode=ms.PYNATIVE_MODE)

    def test_a_frozen_parameter_cannot_be_named(self):
        with (
            pytest.raises(BoatValueError, match="frozen"),
            record_grad(param(1, requires_grad=False)),
        ):
            pass

    @open_tape
    def test_nested_blocks_and_repeated_gradients(self):
        p = param(2)
        with record_grad():
            with record_grad():
                square = p * p
            assert lists(grad_unused_zero(square, [p])) == [[4]]
            assert lists(grad_unused_zero(lambda: square * square, [p])) == [[32]]
            cube = square * p
        assert lists(grad_unused_zero(cube, [p])) == lists(grad_unused_zero(cube, [p])) == [[12]]

    @open_tape
    def test_an_exception_ends_only_its_own_block(self):
        p = param(2)
        with pytest.raises(KeyError), record_grad():
            raise KeyError
        assert not autograd.is_tracked(p * p)
        with record_grad():
            with pytest.raises(KeyError), record_grad():
                raise KeyError
            loss = p * p
        assert lists(grad_unused_zero(loss, [p])) == [[4]]

    @open_tape
    def test_a_step_does_not_change_a_recorded_gradient(self):
        layer = nn.Dense(2, 1, has_bias=False)
        copy_parameter_from_list(layer, [np.array([[1, 2]])])
        x = Tensor([[1.0, 1.0]])
        with record_grad(x):
            loss = (layer(x) ** 2).sum() + l2_reg([layer.weight])
        nn.SGD([layer.weight], 1.0)(tuple(grad_unused_zero(loss, [layer.weight])))
        assert layer.weight.tolist() == [[-7, -8]]
        assert lists(grad_unused_zero(loss, [layer.weight, x])) == [[[8, 10]], [[6, 12]]]

    @open_tape
    def test_a_whole_training_loop_inside_one_block(self):
        p = param(8)
        optimizer = nn.SGD([p], 0.25)
        with record_grad():
            for _ in range(3):
                optimizer(tuple(grad_unused_zero((p * p).sum(), [p])))
        assert p.tolist() == [1]

    @open_tape
    def test_compiled_code_keeps_the_values_that_it_was_recorded_with(self):
        model = CompiledPair()
        model(tensor(1, 1))
        with record_grad():
            loss = model(tensor(1, 1))
        ops.assign(model.a, tensor(10, 20))
        for _ in range(2):
            assert lists(grad_unused_zero(loss, [model.a, model.b])) == [[6, 16], [1, 4]]


class OwnBprop(Pair):
    """Its derivatives are wrong on purpose, so that their source is plain."""

    def __init__(self):
        super().__init__()
        self.internal_params = [self.a]

    def construct(self, x, scale=1.0):
        return x * self.a * scale

    def bprop(self, x, scale, output, seed):
        return (7 * seed * x, None), {self.a: 5 * seed * output}


class TestOwnBprop:
    @open_tape
    @both_forms
    def test_it_is_followed_to_inputs_and_parameters(self, grad):
        model, x = OwnBprop(), tensor(1, 3)
        found = grad(lambda: (model(2 * x) * model.b).sum(), [x, model.a, model.b])
        assert lists(found) == [[84, 336], [30, 240], [2, 12]]

    @both_forms
    def test_several_inputs_and_outputs(self, grad):
        class Swap(nn.Cell):
            def construct(self, x, y):
                return x + 0, y + 0

            def bprop(self, x, y, output, seeds):
                return seeds[1], seeds[0]

        x, y = tensor(1), tensor(2)
        assert lists(grad(lambda: 3 * Swap()(x, y)[0], [x, y])) == [[0], [3]]

    @open_tape
    def test_changed_parameters_are_refused(self):
        model = OwnBprop()
        with record_grad():
            loss = model(tensor(1, 1)).sum()
        ops.assign(model.a, tensor(0, 0))
        with pytest.raises(BoatRuntimeError, match="OwnBprop have changed"):
            grad_unused_zero(loss, [model.a])


class TestSecondDerivatives:
    @open_tape
    @both_forms
    def test_a_result_is_refused(self, grad):
        p = param(2)
        (first,) = grad(lambda: p**3, [p])
        with pytest.raises(BoatRuntimeError, match="second derivative"):
            grad_unused_zero(first, [p])
        assert lists(grad(lambda: p**3, [p])) == [[12]]

    @both_forms
    @pytest.mark.parametrize("inner", FORMS)
    @pytest.mark.parametrize("mixed", [False, True])
    def test_a_result_inside_a_larger_loss_is_refused(self, grad, inner, mixed):
        x, y = tensor(2), tensor(3)
        with pytest.raises(BoatRuntimeError, match="second derivative"):
            grad(lambda: inner(lambda: x * y * y, [y])[0] + x * y, [x if mixed else y])

    @pytest.mark.since(2, 7, 1, "the error leaves ms.grad's tape open")
    def test_ms_grad_around_it_is_refused(self):
        with pytest.raises(BoatRuntimeError, match="second derivative"):
            ms.grad(lambda x: grad_unused_zero(ops.square, [x])[0] * x)(tensor(2))
        assert ms.grad(ops.square)(tensor(2)).tolist() == [4]

    @both_forms
    def test_ms_grad_inside_it_is_refused(self, grad):
        p = param(2)
        with pytest.raises(BoatRuntimeError, match="second derivative"):
            grad(lambda: ms.grad(lambda x: x * x * p)(tensor(1)) * p, [p])

    @open_tape
    def test_a_stopped_result_is_a_constant(self):
        p = param(2)
        with record_grad():
            (first,) = stop_grads(grad_unused_zero(p**3, [p]))
            loss = first * p
        assert lists(grad_unused_zero(loss, [p])) == [[12]]


class TestAccumulation:
    def test_set_add_skip_and_average(self):
        model = Pair()
        update_grads([tensor(2, 4), None], model)
        assert not hasattr(model.b, "grad")
        average_grad(model, 1)
        update_grads((np.array([2, 4]), tensor(8, 8)), model)
        average_grad(model, np.int64(4))
        assert held(model) == [[1, 2], [2, 2]]
        assert model.a.grad.dtype == ms.float32
        model.a.grad = None
        update_grads([tensor(5, 5), None], model)
        assert held(model) == [[5, 5], [2, 2]]

    def test_plain_tensors_duplicate_names_and_repeats(self):
        x, p, q = tensor(0), param(0), param(0)
        update_tensor_grads([x, p, q, x], [tensor(1), tensor(2), tensor(3), tensor(4)])
        assert lists([x.grad, p.grad, q.grad]) == [[5], [2], [3]]

    def test_the_stored_gradient_is_a_copy(self):
        p, source = param(0), param(1)
        update_tensor_grads([p], [source])
        ops.assign(source, tensor(9))
        assert p.grad.tolist() == [1]

    @open_tape
    def test_a_generator_of_gradients_inside_a_recording(self):
        p = param(3)
        with record_grad():
            update_tensor_grads([p], (grad_unused_zero(p * p, [p])[0] for _ in range(1)))
        assert p.grad.tolist() == [6]

    @pytest.mark.parametrize("second", [[], [np.ones(1)], [np.ones(2)] * 2, ["text"]])
    def test_bad_lists_change_nothing(self, second):
        model, values = Pair(), [tensor(9, 9), *second]
        update_grads([tensor(1, 1)] * 2, model)
        for call in (
            lambda: update_grads(values, model),
            lambda: update_tensor_grads(model.trainable_params(), values),
            lambda: copy_parameter_from_list(model, values),
        ):
            with pytest.raises(BoatError):
                call()
        assert held(model) == [[1, 1], [1, 1]]
        assert lists(model.trainable_params()) == [[1, 2], [3, 4]]

    @pytest.mark.parametrize("size", [0, -1, 1.5, np.nan, np.inf, True, None, "2"])
    def test_bad_batch_sizes_change_nothing(self, size):
        model = Pair()
        update_grads([tensor(1, 1)] * 2, model)
        with pytest.raises(BoatError, match="batch_size"):
            average_grad(model, size)
        assert held(model) == [[1, 1], [1, 1]]

    def test_swapped_arguments_and_integer_targets(self):
        with pytest.raises(BoatTypeError, match="Cell"):
            update_grads(Pair(), [tensor(1, 1)] * 2)
        with pytest.raises(BoatTypeError, match="float32"):
            update_tensor_grads([Tensor([1])], [tensor(0.5)])


class TestCopy:
    @pytest.mark.parametrize("sgd", [nn.SGD, optim.SGD])
    def test_an_optimizer_that_has_stepped_stays_connected(self, sgd):
        model, source = Pair(), [tensor(10, 20), param(30, 40)]
        optimizer, ones = sgd(model.trainable_params(), 1.0), (tensor(1, 1), tensor(1, 1))
        optimizer(ones)
        copy_parameter_from_list(model, source)
        optimizer(ones)
        assert lists(model.trainable_params()) == [[9, 19], [29, 39]]
        assert lists(source) == [[10, 20], [30, 40]]

    def test_a_models_own_parameters_can_be_swapped(self):
        model = Pair()
        copy_parameter_from_list(model, [model.b, model.a.reshape(2)])
        assert lists(model.trainable_params()) == [[3, 4], [1, 2]]

    def test_frozen_parameters_are_skipped_and_arrays_not_shared(self):
        model, array = Pair(), np.array([5, 0, 6], np.float32)
        model.a.requires_grad = False
        copy_parameter_from_list(model, [array[::2]])
        array[:] = 0
        assert lists([model.a, model.b]) == [[1, 2], [5, 6]]


class TestL2AndStop:
    def test_value_and_gradient(self):
        model = Pair()
        assert float(l2_reg(model.get_parameters())) == 30
        assert float(l2_reg(Tensor(3.0))) == 9
        assert float(l2_reg([])) == 0
        params = model.trainable_params()
        assert lists(ms.grad(lambda: l2_reg(params), None, params)()) == [[2, 4], [6, 8]]

    def test_inside_a_compiled_cell(self):
        class Penalised(Pair):
            @ms.jit
            def construct(self):
                return l2_reg((self.a, self.b))

        assert float(Penalised()()) == 30

    def test_compiled_second_derivative(self):
        def penalty(x):
            return l2_reg([x, 2 * x])

        def slope(x):
            return ms.grad(penalty)(x).sum()

        def curvature(x):
            return ms.grad(slope)(x)

        assert ms.jit(curvature)(tensor(0, 1)).tolist() == [10, 10]

    @pytest.mark.parametrize("helper", [l2_reg, stop_grads])
    def test_wrong_kinds(self, helper):
        for bad in (Pair(), [1.0]):
            with pytest.raises(BoatTypeError):
                helper(bad)

    def test_stop_grads_detaches_copies_and_keeps_none(self):
        p = param(3)
        copy, nothing = stop_grads([p, None])
        assert lists(grad_unused_zero(lambda: stop_grads([p])[0] * p, [p])) == [[3]]
        ops.assign(p, tensor(0))
        assert copy.tolist() == [3] and nothing is None


class TestFreezing:
    @pytest.mark.since(2, 7, 1, "MindSpore cannot build InstanceNorm")
    def test_a_round_trip_restores_weights_and_only_weights(self):
        model = nn.SequentialCell(
            nn.Dense(2, 2),
            nn.BatchNorm1d(2),
            nn.BatchNorm2d(2, affine=False),
            nn.BatchNorm2d(2, use_batch_statistics=False),
            nn.BatchNorm2d(2, 1e-5, 0.9, False, use_batch_statistics=False),
            nn.BatchNorm3d(2, affine=False),
            nn.BatchNorm3d(2),
            nn.InstanceNorm2d(2, affine=False),
            nn.GroupNorm(1, 2, affine=False),
            ms.mint.nn.BatchNorm1d(2),
            ms.mint.nn.GroupNorm(1, 2, affine=False),
            nn.LSTM(2, 2),
        )
        model[0].calls = Parameter(Tensor(0), name="calls", requires_grad=False)
        before = [p.name for p in model.trainable_params()]
        stop_model_grad(model)
        assert model.trainable_params() == []
        require_model_grad(model)
        assert [p.name for p in model.trainable_params()] == before

    @open_tape
    def test_an_unfrozen_model_trains(self):
        model = Pair()
        stop_model_grad(model)
        require_model_grad(model)
        found = by_recording(lambda: model(tensor(1, 1)), model.trainable_params())
        assert_array_equal(lists(found), [[6, 16], [1, 4]])

    def test_none_is_an_assertion_error_under_python_o(self):
        script = (
            "from boat_ms.errors import BoatError\n"
            "from boat_ms.utils.op_utils import require_model_grad, stop_model_grad\n"
            "for helper in (require_model_grad, stop_model_grad):\n"
            "    try:\n"
            "        helper()\n"
            "    except AssertionError as error:\n"
            "        print(__debug__, isinstance(error, BoatError))\n"
        )
        run = subprocess.run([sys.executable, "-O", "-c", script], capture_output=True, text=True)
        assert run.stdout.splitlines() == ["False True"] * 2, run.stderr


def test_list_arithmetic_compiles():
    @ms.jit
    def compiled(a, b):
        joined = op_utils.cat_list_to_tensor([a, b])
        return joined, op_utils.list_tensor_norm([a, b]), op_utils.list_tensor_matmul([a], (a,))

    assert [x.tolist() for x in compiled(Tensor([3.0]), Tensor([[4.0]]))] == [[3, 4], 5, 9]


def test_implicit_hypergradients_compile_once():
    x, y = ms.Parameter([1.0], name="x"), ms.Parameter([3.0], name="y")

    def hypergradient(batch):
        upper, lower = lambda: (y * y).sum(), lambda: ((y - batch * x) ** 2).sum()
        return float(op_utils.conjugate_gradient([y], [x], upper, lower, 3)[0])

    assert hypergradient(Tensor([3.0])) == pytest.approx(18)
    before = Executable.compilations
    assert hypergradient(Tensor([2.0])) == pytest.approx(12)
    assert Executable.compilations == before
