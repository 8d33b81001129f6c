"""BOAT's older spellings, and remedies that a `Problem` can follow."""

import re

import numpy as np
import pytest
from mindspore import nn
from support.compat import Program, loss_config, lower_loss

import boat_ms as boat


@pytest.mark.filterwarnings("error::boat_ms.errors.BoatWarning")
@pytest.mark.parametrize(
    ("older", "present"),
    [
        (
            {"fo_gm": None, "dynamic_op": ["NGD"], "hyper_op": ["FD"], "cuda": False, "VFM": {}},
            {"gm_op": "NGD", "na_op": "FD"},
        ),
        ({"fo_gm": "VSM", "VSM": {"z_loop": 2}}, {"fo_op": "VSO", "VSO": {"z_loop": 2}}),
        ({"fo_gm": "mesm", "fo_op": "MESO"}, {"fo_op": "MESO"}),
    ],
)
def test_older_spellings_build_the_same_method(older, present):
    first, second = (Program(**config).problem().optimizer.method for config in (older, present))
    assert repr(first) == repr(second)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gm_op": "NGD", "na_op": "CG", "hyper_op": "FD"}, "'na_op'.*'hyper_op'"),
        ({"gm_op": "NGD", "dynamic_op": ["NGD", "DI"], "na_op": "CG"}, "'gm_op'.*'dynamic_op'"),
        ({"fo_ol": "VSO", "fo_gm": "VFM"}, "'fo_ol'.*'fo_gm'"),
        ({"fo_op": "VSO", "VSO": {"z_loop": 2}, "VSM": {"z_loop": 3}}, "'VSO' and 'VSM'"),
    ],
)
def test_two_spellings_that_disagree_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        Program(**config).problem()


@pytest.mark.filterwarnings("ignore::boat_ms.errors.ConvergenceWarning")
@pytest.mark.parametrize("operations", [["NS"], ["IAD", "NS"]])
def test_a_diverging_ns_names_a_rate_that_converges(operations):
    program = Program(gm_op="NGD", na_op=operations, lower_iters=1)
    program.config["lower_level_opt"] = nn.SGD([program.model.w], 3.0)
    problem = program.problem()
    with pytest.raises(ValueError, match=r"NS grows.*'lower_level_opt'") as caught:
        problem.run_iter(*program.feeds, 0)
    assert not re.search("IAD|Neumann|step_size", str(caught.value))
    problem.optimizer.inner.set_lr(float(re.search(r"rate of ([\d.e-]+)", str(caught.value))[1]))
    assert np.isfinite(problem.run_iter(*program.feeds, 0)[0]).all()


def test_an_unfinished_solve_names_the_keys_to_change():
    program = Program(gm_op="NGD", na_op="NS", lower_iters=1, copy_last_param=False)
    program.config["lower_level_opt"] = nn.SGD([program.model.w], 0.05)
    with pytest.warns(boat.ConvergenceWarning, match=r"NS assumes.*'lower_iters'.*RAD"):
        program.problem().run_iter(*program.feeds, 0)


def test_a_kink_names_an_option_that_a_problem_takes():
    def lasso(feed, upper, lower):
        return lower_loss(feed, upper, lower) + lower.w.abs().sum()

    program = Program(gm_op="NGD", na_op="RAD")
    problem = boat.Problem(program.config, loss_config() | {"lower_level_loss": lasso})
    with pytest.warns(boat.BoatWarning, match=r"\['inner_options'\]\['prox'\]"):
        problem.build_ll_solver().build_ul_solver().run_iter(*program.feeds, 0)

    program = Program(gm_op="NGD", na_op="RAD", inner_options={"prox": boat.L1(100.0)})
    program.problem().run_iter(*program.feeds, 0)
    assert not program.w.any()
