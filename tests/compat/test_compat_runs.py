"""BOAT programs, run on ridge against float64 NumPy."""

import dataclasses
import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import COOTensor, Tensor, nn, ops
from numpy.testing import assert_allclose
from support.compat import RATE, UPPER_RATE, Program, feed, loss_config, lower_loss, upper_loss
from support.problems import Holder, central_difference, flat

import boat_ms as boat
from boat_ms.methods import Estimate
from boat_ms.utils import op_utils

pytestmark = pytest.mark.filterwarnings("error::boat_ms.BoatWarning")

RAD = {"gm_op": ["NGD"], "na_op": ["RAD"]}


def close(got, want):
    assert_allclose(got, want, rtol=1e-4, atol=1e-6)


def unrolled(program, x, w=None, **options):
    return central_difference(lambda x: program.outer_loss(program.descended(x, w, **options)), x)


@pytest.fixture
def registry():
    before = dict(boat.Operation_REGISTRY)
    yield boat.register_class
    boat.Operation_REGISTRY.clear()
    boat.Operation_REGISTRY.update(before)


def test_steps_results_and_the_log(tmp_path, capsys):
    program = Program(**RAD, loss_log_path=tmp_path / "log.json", verbose=True, inner_options={})
    problem, x, w = program.problem(), program.x0, np.zeros(4)
    for t in range(2):
        results, seconds = problem.run_iter(*program.feeds, current_iter=t)
        x, w = x - UPPER_RATE * unrolled(program, x, w), program.descended(x, w)
        close([program.x, program.w], [x, w])
        close(results, [program.outer_loss(w)])
        assert type(results[0]) is float
        assert seconds > 0
        assert f"{results:.4f}" == f"{results[0]:.4f}"
    fit = 0.5 * np.mean((program.train[0] @ w - program.train[1]) ** 2)
    last = json.loads((tmp_path / "log.json").read_text())[-1]
    close(list(last.values()), [1, fit + 0.5 * np.exp(x) @ w**2, program.outer_loss(w)])
    printed = capsys.readouterr().out.splitlines()[-1]
    assert printed == f"ll_loss: {last['ll_loss']}  ul_loss: {last['ul_loss']}"


@pytest.mark.parametrize("finisher", ["CG", "NS"])
def test_return_grad_is_the_true_hypergradient(finisher):
    program = Program(gm_op="NGD", na_op=finisher, CG={"k": 4 if finisher == "CG" else 42})
    ops.assign(program.model.w, Tensor(program.solution(program.x0), ms.float32))
    problem = program.problem()
    problem.boat_configs["return_grad"] = True
    for t in range(2):  # calls do not add up
        grads, _ = problem.run_iter(*program.feeds, current_iter=t)
        assert [grad.shape for grad in grads] == [(4,)]
        close(flat(grads), program.hypergradient())
    close(program.x, program.x0)
    problem.boat_configs["return_grad"] = False
    problem.run_iter(*program.feeds, current_iter=2)
    close(program.x, program.x0 - UPPER_RATE * program.hypergradient())


def test_gda_uses_the_users_mixture_and_leaves_the_feeds_alone():
    program = Program(gm_op=["GDA", "NGD"], na_op="RAD", return_grad=True)
    before = [dict(given) for given in program.feeds]
    grads, _ = program.problem().run_iter(*program.feeds, 0)
    close(flat(grads), unrolled(program, program.x0, share=lambda k: (0.5 * 0.9**k) ** 2))
    for given, kept in zip(program.feeds, before, strict=True):
        assert given.keys() == kept.keys()
        assert all(given[key] is kept[key] for key in kept)


def test_copy_last_param_false_starts_from_the_model_and_leaves_it():
    program = Program(**RAD, copy_last_param=False, return_grad=True)
    problem = program.problem()
    for t, w in enumerate([np.zeros(4), np.ones(4)]):
        op_utils.copy_parameter_from_list(program.model, [w])
        close(flat(problem.run_iter(*program.feeds, t)[0]), unrolled(program, program.x0, w))
        close(program.w, w)


def test_ngd_discards_the_lower_optimizers_state():
    program = Program(**RAD, lower_iters=1, return_grad=True)
    program.config["lower_level_opt"] = nn.Momentum([program.model.w], RATE, 0.9)
    problem = program.problem()
    for t in range(2):
        problem.run_iter(*program.feeds, t)
    close(program.w, program.descended(program.x0, steps=2))


def test_new_sparse_feeds_at_each_iteration():
    def sparse(pair):
        index = np.argwhere(pair[0])
        parts = Tensor(index, ms.int32), Tensor(pair[0][tuple(index.T)], ms.float32)
        return feed(pair) | {"data": COOTensor(*parts, pair[0].shape)}

    program = Program(**RAD, return_grad=True, inner_options={})
    problem, random = program.problem(), np.random.default_rng(0)
    # More feeds than it takes to warn of recompiling; the last has another number of entries.
    for t, stored in enumerate([60] * 7 + [50]):
        for name in "train", "val":
            mask = random.permutation(120).reshape(30, 4) < stored
            setattr(program, name, (random.normal(size=(30, 4)) * mask, random.normal(size=30)))
        want = unrolled(program, program.x0, program.w)
        close(flat(problem.run_iter(sparse(program.train), sparse(program.val), t)[0]), want)


@pytest.mark.parametrize("shared", [True, False])
def test_iad_over_task_lists(shared):
    tasks = [Program(seed) for seed in range(3)]
    tasks[1].val = tuple(part[:20] for part in tasks[1].val)  # so that it cannot be stacked
    start, no_penalty = np.linspace(-1, 1, 4), np.full(4, -np.inf)
    program = tasks[0]
    program.model = Holder(w=start if shared else np.zeros(4))
    program.hyper = program.model if shared else Holder(w=start)
    config = program.config | program.objects() | {"gm_op": "NGD", "na_op": "IAD"}
    losses = {"lower_level_loss": upper_loss, "upper_level_loss": upper_loss}
    problem = boat.Problem(config, losses, accumulate_grad=True, lower_iters=1)
    problem.build_ll_solver().build_ul_solver()

    def each(w):
        return [task.outer_loss(task.descended(no_penalty, w, 1)) for task in tasks]

    results, _ = problem.run_iter([feed(t.train) for t in tasks], [feed(t.val) for t in tasks], 0)
    close(results, each(start))
    want = start - UPPER_RATE * central_difference(lambda w: np.mean(each(w)), start)
    close(flat([program.hyper.w]), want)
    assert shared or not program.w.any()


def test_only_the_listed_variables_move():
    program = Program(**RAD)
    program.hyper.unlisted = extra = ms.Parameter([1.0], name="unlisted")
    both = [program.hyper.x, extra]
    program.config["upper_level_opt"] = nn.SGD(both, UPPER_RATE, weight_decay=0.1)
    program.problem().run_iter(*program.feeds, 0)
    assert float(extra) == 1
    assert extra.requires_grad
    close(program.x, program.x0 - UPPER_RATE * (unrolled(program, program.x0) + 0.1 * program.x0))


def test_the_forms_that_boats_readme_shows():
    program = Program(fo_op=None, fo_ol=["VFO"], VFO={"y_hat_lr": RATE, "eta": 1.5})
    lower_opt, upper_opt = (
        program.config.pop(f"{level}_level_opt") for level in ("lower", "upper")
    )
    del program.config["lower_level_var"], program.config["upper_level_var"]
    problem = boat.Problem(program.config, loss_config())
    problem.build_ll_solver(lower_opt)
    problem.build_ul_solver(upper_opt)
    x, w = program.x0, np.zeros(4)
    for t in range(3):
        problem.run_iter(*program.feeds, current_iter=t)
        gap_x = 0.5 * np.exp(x) * (w**2 - program.descended(x, w) ** 2)
        gap_w, slope = program.gradient(x, w), program.slope(w)
        weight = max(0, 1.5 - slope @ gap_w / (gap_x @ gap_x + gap_w @ gap_w))
        x, w = x - UPPER_RATE * weight * gap_x, w - RATE * (slope + weight * gap_w)
    assert np.abs(x - program.x0).max() > 1e-3
    close([program.x, program.w], [x, w])


SETTINGS = {"eta": 0.2, "gamma_1": 0.1, "c0": 4.0}


def meso_step(program, x, w, z, t):
    w = w - RATE * (
        program.slope(w) / (4 * max(t, 1) ** 0.25) + program.gradient(x, w) - 0.1 * (w - z)
    )
    z = z - 0.2 * (program.gradient(x, z) + 0.1 * (z - w))
    return x - UPPER_RATE * 0.5 * np.exp(x) * (w**2 - z**2), w, z


def test_batch_lists_step_for_each_batch_and_follow_current_iter():
    program = Program(fo_op="MESO", MESO=SETTINGS, fogo_batch_input=True)
    train, val = program.feeds
    # In boat-ms, building the upper solver is optional.
    problem = boat.Problem(program.config, loss_config()).build_ll_solver()
    results, _ = problem.run_iter([train] * 2, [val] * 2, current_iter=15)
    first = meso_step(program, program.x0, np.zeros(4), np.zeros(4), 15)
    second = meso_step(program, *first, 15)
    close([program.x, program.w], second[:2])
    close(results, [program.outer_loss(state[1]) for state in (first, second)])


def test_a_first_order_operation_built_by_hand():
    program = Program(MESO=SETTINGS | {"eta": 9.0})
    operation = boat.fo_ol.MESO(*program.arguments().values())
    operation.eta = 0.2
    x, w, _ = meso_step(program, program.x0, np.zeros(4), np.zeros(4), 0)
    close(operation.optimize(*program.feeds, 0), program.outer_loss(w))
    close([program.x, program.w], [x, w])


def test_chains_built_by_hand():
    program = Program(RGT={"truncate_iter": 1})
    arguments = program.arguments()
    lower = boat.gm_ol.makes_functional_dynamical_system(
        ["NGD"], **{key: value for key, value in arguments.items() if "_var" not in key}
    )
    del arguments["lower_loop"]
    upper = boat.na_ol.makes_functional_na_operation(["RAD", "RGT"], **arguments)
    feeds = dict(zip(["ll_feed_dict", "ul_feed_dict"], program.feeds, strict=True))
    assert lower.optimize(**feeds, current_iter=0) == [{"gradient_operator_results": -1}]
    w = program.descended(program.x0)
    close(program.w, w)
    (record,) = upper.compute_gradients(**feeds, auxiliary_model=program.model)
    close(record["gradient_operator_results"]["upper_loss"], program.outer_loss(w))
    want = unrolled(program, program.x0, program.descended(program.x0, steps=1), steps=2)
    close([flat([program.hyper.x.grad]), program.x, program.w], [want, program.x0, w])

    # Alone, a finisher takes the lower steps itself, and adds to what is there.
    boat.na_ol.RAD(**arguments).compute_gradients(*program.feeds)
    close(flat([program.hyper.x.grad]), want + unrolled(program, program.x0, w))


def test_dms_strategy_can_change_between_steps():
    program = Program(gm_op=["DM", "NGD", "GDA"], na_op="RAD", lower_iters=1)
    problem = program.problem()
    problem._ll_solver.strategy = "s1"
    problem.run_iter(*program.feeds, 0)
    assert problem.optimizer.method.strategy == "s1"
    close(program.w, program.descended(program.x0, steps=1, share=lambda k: 0.9**2))
    problem._ll_solver.gradient_instances[-1].strategy = "s4"
    with pytest.raises(ValueError, match=r"strategy.*'s1' or"):
        problem.run_iter(*program.feeds, 1)


class Jump(boat.gm_ol.DynamicalSystem):
    """Sets y to the feed's ``solution``, and steps x along ones."""

    def __init__(self, ll_var, ul_var, **kwargs):
        super().__init__(**kwargs)
        self.ll_var, self.ul_var = ll_var, ul_var

    def optimize(self, ll_feed_dict, ul_feed_dict, current_iter):
        ops.assign(self.ll_var[0], ll_feed_dict["solution"])
        loss = self.ul_objective(ul_feed_dict, self.ul_model, self.ll_model, weights=current_iter)
        if self.solver_config["Jump"]["steps_x"]:
            self.solver_config["upper_level_opt"]((ops.ones(4),))
            return float(loss)
        op_utils.update_tensor_grads(self.ul_var, [ops.ones(4)])
        return {"upper_loss": float(loss)}


@pytest.mark.parametrize("steps_x", [True, False])
def test_a_custom_operation(registry, steps_x):
    assert registry(Jump) is Jump
    program = Program(fo_op="Jump", Jump={"steps_x": steps_x}, return_grad=True)
    problem, w = program.problem(), program.solution(program.x0)
    program.feeds[0]["solution"] = Tensor(w, ms.float32)
    grads, _ = problem.run_iter(*program.feeds, 0)
    close(flat(grads), program.hypergradient() if steps_x else np.ones(4))
    close(program.x, program.x0)
    program.config["return_grad"] = False
    for t in 1, 2:
        close(problem.run_iter(*program.feeds, t)[0], [program.outer_loss(w) + t])
        close(program.x, program.x0 - t * UPPER_RATE)
    close(
        problem.loss_history[-1]["ll_loss"],
        float(lower_loss(program.feeds[0], program.hyper, program.model)),
    )


def test_a_subclass_replaces_a_built_in_operation(registry):
    @registry
    class MESO(boat.fo_ol.MESO):
        def optimize(self, *args):
            return -super().optimize(*args)

    program = Program(fo_op="MESO", MESO=SETTINGS)
    problem = program.problem()
    x, w, z = meso_step(program, program.x0, np.zeros(4), np.zeros(4), 0)
    close(problem.run_iter(*program.feeds, 0)[0], [-program.outer_loss(w)])
    program.config["return_grad"] = True
    grads, _ = problem.run_iter(*program.feeds, 1)
    close([program.x, x - UPPER_RATE * flat(grads)], [x, meso_step(program, x, w, z, 1)[0]])


def test_a_registered_native_method(registry):
    @registry
    @dataclasses.dataclass
    class Shrink(boat.Method):
        factor: float

        def hypergradient(self, problem, state):
            return Estimate(problem.x * self.factor, problem.solve())

    program = Program(gm_op="NGD", na_op="shrink", Shrink={"factor": 0.2})
    program.problem().run_iter(*program.feeds, 0)
    close([program.x, program.w], [0.9 * program.x0, program.descended(program.x0)])
