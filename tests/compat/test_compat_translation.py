"""Each combination of operations becomes the right native method. Nothing is compiled here."""

import itertools

import pytest
from support.compat import RATE, Program, loss_config

import boat_ms as boat
from boat_ms import methods as m

SETTINGS = {
    "lower_iters": 5,
    "DI": {"lr": 0.03},
    "GDA": {"alpha_init": 0.4, "alpha_decay": 0.8},
    "DM": {"auxiliary_v_lr": 9, "tau": 0.02, "p": 50, "mu0": 0.7, "eta0": 0.6, "strategy": "s2"},
    "CG": {"k": 7, "tolerance": 1e-4},
    "FD": {"r": 0.02},
    "IAD": {"rho": 2},
}
NEUMANN = m.Neumann(7, RATE, tol=1e-4)
FINISHERS = {
    "RAD": m.Unroll(),
    "RGT RAD": m.Unroll(3),
    "CG": m.CG(7, 1e-4),
    "RGT CG": m.CG(7, 1e-4),
    "NS": NEUMANN,
    "FD": m.FD(radius=0.02),
    "IGA": m.IGA(),
    "IAD": m.Unroll(),
    "IAD FOA": m.FirstOrder(),
    "IAD CG": m.IMAML(proximal=2, solver=m.CG(7, 1e-4)),
    "NS IAD": m.IMAML(proximal=2, solver=NEUMANN),
}


@pytest.fixture(scope="module")
def build():
    program = Program(**SETTINGS)

    def build(**config):
        problem = boat.Problem(program.config | config, loss_config())
        return problem.build_ll_solver().build_ul_solver()

    return build


def rounded(method):
    """The lower rate comes back from the optimizer in float32."""
    solver = getattr(method, "solver", method)
    if isinstance(solver, m.Neumann):
        solver.step_size = round(solver.step_size, 6)
    return method


@pytest.mark.parametrize("finisher", FINISHERS)
def test_nested_combinations(build, finisher):
    for gda, di, ptt in itertools.product([[], ["GDA"]], [[], ["DI"]], [[], ["PTT"]]):
        if di and "IAD" in finisher:
            continue
        truncated = {"truncate_iter": 2 if "RGT" in finisher else 0}
        problem = build(gm_op=["NGD", *gda, *di], na_op=[*finisher.split(), *ptt], RGT=truncated)
        method, wrappers = problem.optimizer.method, {}
        while hasattr(method, "method"):
            wrappers[type(method).__name__], method = method, method.method
        assert rounded(method) == FINISHERS[finisher]
        assert set(wrappers) == {*gda, *di, *ptt} | ({"IAD"} & set(finisher.split()))
        assert not di or wrappers["DI"].lr == 0.03
        assert not gda or (wrappers["GDA"].alpha, wrappers["GDA"].decay) == (0.4, 0.8)
        assert problem.optimizer.inner.steps == 5


@pytest.mark.parametrize("finisher", ["RAD", "CG"])
def test_dm(build, finisher):
    common = {"tau": 0.02, "line_search": finisher == "CG"}
    plain = build(gm_op=["DM", "NGD"], na_op=[finisher], lower_iters=1)
    assert plain.optimizer.method == m.DM(eta=0.6, **common)
    mixed = build(gm_op=["DM", "GDA", "NGD"], na_op=[finisher], lower_iters=1)
    method = mixed.optimizer.method
    assert method.loss is not None
    assert method == m.DM(mu=0.7, p=50, strategy="s2", loss=method.loss, **common)
    assert [type(op).__name__ for op in mixed._ll_solver.gradient_instances] == ["GDA", "NGD", "DM"]


VSO = {"z_loop": 4, "z_lr": 0.2, "ll_l2_reg": 0.1, "ul_l2_reg": 0.01, "ul_ln_reg": 10}
PGDO = {"y_hat_lr": 0.2, "gamma_init": 1, "gamma_max": 2, "gamma_argmax_step": 30}
PGDO_OPTIONS = {"gamma_init": 1, "gamma_max": 2, "gamma_steps": 30, "lr": 0.2}


@pytest.mark.parametrize(
    ("name", "section", "expected", "steps"),
    [
        (
            "VSO",
            VSO | {"reg_decay": True},
            m.VSO(steps=4, lr=0.2, inner_l2=0.2, outer_l2=0.02, barrier=10, decay=1),
            5,
        ),
        ("VFO", {"eta": 0.3, "u1": 0.1, "y_hat_lr": 0.2}, m.VFO(eta=0.3, lr=0.2), 5),
        ("VFO", {"u1": 0.1}, m.VFO(eta=0.1, barrier="value", lr=0.1), 5),
        ("VFO", None, m.VFO(eta=0.5, lr=0.1), 5),
        (
            "MESO",
            {"eta": 0.3, "gamma_1": 0.02, "c0": 4, "y_hat_lr": 9},
            m.MESO(penalty=4, proximal=0.02, lr=0.3),
            1,
        ),
        ("PGDO", PGDO | {"updata_y_ahead": False}, m.PGDO(**PGDO_OPTIONS), 5),
        (
            "PGDO",
            PGDO | {"update_y_ahead": True, "penalty": "Gradient"},
            m.PGDO(**PGDO_OPTIONS, ahead=True, penalty="gradient"),
            5,
        ),
        ("ALTO", None, m.ALTO(), 1),
        ("GAFFO", None, m.BoatGAFFO(), 5),
        (
            "GAFFO",
            {"lambda": 0.01, "lower_step_size": 0.3, "maximize": False, "projection": list},
            m.BoatGAFFO(gap_lambda=0.01, lr=0.3, maximize=False, projection=list),
            5,
        ),
        ("SOBA", None, m.SOBA(), 5),
        ("neumann", {"steps": 4}, m.Neumann(4), 5),
    ],
)
def test_first_order(build, name, section, expected, steps):
    # The other two lists stay populated, as in BOAT's programs.
    problem = build(fo_op=name, gm_op=["NGD"], na_op=["RAD"], **{name: section})
    assert problem.optimizer.method == expected
    assert problem.optimizer.inner.steps == steps


def test_a_native_method_composes_with_lower_dynamics(build):
    method = build(gm_op=["DI"], na_op="nystrom").optimizer.method
    assert method == m.DI(m.Nystrom(), lr=0.03)
    assert build(na_op=[m.CG(3)]).optimizer.method == m.CG(3)


@pytest.mark.parametrize(
    ("gm", "na", "more", "message"),
    [
        ("", "", {}, "No method"),
        ("GDA", "RAD", {}, "NGD or DM"),
        ("NGD", "PTT", {}, "must contain one of"),
        ("NGD", "RAD CG", {}, "must contain one of"),
        ("NGD", "Unroll PTT", {}, "stands alone"),
        ("NGD", "FOA CG", {}, "FOA drops"),
        ("DM", "NS", {"lower_iters": 1}, "RAD or CG"),
        ("DM", "RAD", {}, "lower_iters'] must be 1"),
        ("NGD", "RGT RAD", {}, "truncate_iter'] must be at least 1"),
        ("NGD", "RGT RAD", {"RGT": {"truncate_iter": 5}}, "must be below"),
        ("NGD", "FD", {"RGT": {"truncate_iter": 1}}, "must be 0"),
        ("NGD", "RAD", {"GDA": {"alpha_init": 1.5}}, "alpha_init"),
        ("NGD GDA", "RAD", {"GDA": {"alpha_init": 0}}, "alpha_init"),
        ("NGD GDA", "RAD", {"GDA": {"alpha_decay": 0}}, "alpha_decay"),
        ("NGD DI", "IAD", {}, "IAD and DI"),
        ("NGD DI", "RAD", {"accumulate_grad": True}, "task lists"),
        ("NGD", "IAD", {"upper_level_var": []}, "equal parameter shapes"),
    ],
)
def test_check_status(build, gm, na, more, message):
    with pytest.raises(AssertionError, match=message) as caught:
        build(gm_op=gm.split(), na_op=na.split(), **more)
    assert isinstance(caught.value, boat.BoatError)


def test_a_gradient_that_would_be_zero_is_refused(build):
    with pytest.raises(ValueError, match="learns an initialisation"):
        build(gm_op="NGD", na_op=["FOA", "RAD"])
