"""The gradient-flow analyzer and the callback that feeds it."""

import json
import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from support.problems import Holder, Ridge, ridge_loss, val_loss
from support.quadratic_run import BATCH, SGD, Reported, Run, outer_loss

import boat_ms as boat
from boat_ms import callbacks as cb
from boat_ms.diagnostics import GradientFlowAnalyzer, Thresholds
from boat_ms.errors import BoatError, NonFiniteError

#: A solved inner problem, so that only the outer gradients can give findings.
SOLVED = {"inner_residual": 0.0, "solve_residual": 0.0, "direct_norm": 1.0, "indirect_norm": 1.0}


def run(steps=30, *, metrics=None, others=(), steps_per_call=1, **options):
    flow = cb.GradientFlow(steps_per_call=steps_per_call)
    Run([*others, flow, Reported(SOLVED | (metrics or {}))], **options).run(steps)
    return flow.analyzer


def causes(analyzer):
    return {finding.cause: finding.parameters for finding in analyzer.get_stats().findings}


def with_b(term):
    return lambda batch, hyper, model: 0.5 * (hyper.w**2).sum() + term(hyper.b).sum()


saturated = with_b(lambda b: ops.tanh(8 * b))  # b starts deep in the flat part


def test_a_healthy_run_has_the_figures_of_its_closed_form():
    stats = run().get_stats()
    assert stats.findings == () and not stats.converged
    assert "Nothing looks wrong" in str(stats)
    assert stats.gradient_norm == pytest.approx(math.sqrt(14) * 0.9**29, rel=1e-5)
    figures = stats.convergence_rate, stats.update_ratio, stats.cosine, stats.stability
    assert figures == pytest.approx((0.9, 0.1, 1, 1), rel=1e-5)
    norms, b = 3 * 0.9 ** np.arange(30), stats.parameters["b"]
    expected = norms.mean(), norms.std(), norms[-1], 3
    assert (b.mean, b.std, b.min, b.max) == pytest.approx(expected, rel=1e-5)
    assert stats.oscillation == 0
    assert run(lr=0.3).get_stats().converged


def test_it_names_the_cause():
    vanishing = run(loss=saturated)
    assert causes(vanishing) == {"vanishing": ("b",)}
    assert "'b' is vanishing" in str(vanishing.get_stats())
    assert causes(run(lr=1.98)) == {"oscillating": ("w", "b")}
    assert causes(run(loss=lambda *args: -3 * outer_loss(*args))) == {"exploding": ("w", "b")}
    assert list(causes(run(lr=2.5))) == ["exploding", "oscillating"]
    assert causes(run(lr=1e-9)) == {"small_updates": ()}
    assert "exactly 0" in str(run(loss=with_b(lambda b: 0 * b)).get_stats())


def ridge_findings(method, rate, *, steps=3, outer_rate=0.1, x=None):
    problem, flow = Ridge(), cb.GradientFlow()
    hyper = problem.hyper if x is None else Holder(x=np.full(4, x))
    stock = nn.SGD([problem.model.w], rate)
    inner = boat.InnerOptimizer(problem.model, ridge_loss, stock, steps=steps, check=False)
    outer = boat.OuterOptimizer(
        hyper, val_loss, SGD(outer_rate, [hyper.x]), inner, method=method, callbacks=[flow]
    )
    outer.fit([problem.train], [problem.val], steps=8, progress=False)
    return {finding.cause: finding.message for finding in flow.analyzer.get_stats().findings}


@pytest.mark.parametrize("name", ["outer_loss", "inner_residual"])
def test_the_costly_figures_are_computed_only_if_a_callback_may_read_them(name, tmp_path):
    problem = Ridge()
    inner = boat.InnerOptimizer(
        problem.model, ridge_loss, nn.SGD([problem.model.w], 0.4), steps=3, check=False
    )
    for callback in (
        cb.ProgressBar(show=[name], disable=True),
        cb.EarlyStopping(name),
        cb.Checkpointer(tmp_path, monitor=name),
    ):
        callbacks = [callback, cb.Scheduler("inner.lr", [0.4])]
        stock = nn.SGD([problem.hyper.x], 0.1)
        outer = boat.OuterOptimizer(problem.hyper, val_loss, stock, inner, callbacks=callbacks)
        metrics = outer.step(problem.train, problem.val).metrics
        assert ("inner_residual" in metrics) == (name == "inner_residual")


def test_it_names_causes_that_lie_in_the_inner_problem():
    assert ridge_findings(boat.CG(4), 0.4) == {}
    assert "biased" in ridge_findings(boat.CG(4), 0.001)["inner_residual"]
    assert "method's steps" in ridge_findings(boat.CG(1), 0.4)["solve_residual"]
    assert "More inner steps" in ridge_findings(boat.Unroll(), 0.4, x=-30)["vanishing"]
    exploding = ridge_findings(boat.Unroll(), 1.5, outer_rate=0.0)["exploding"]
    assert "comes through the inner problem" in exploding


def test_an_even_stride_does_not_hide_an_oscillation():
    analyzer = run(40, lr=1.98, steps_per_call=4)
    assert analyzer.step_count() == 10
    assert causes(analyzer) == {"oscillating": ("w", "b")}


def test_clipping_does_not_hide_an_explosion():
    class Clip(cb.Callback):
        def update_grads(self, grads, **kwargs):
            return [grad.clip(-1, 1) for grad in grads]

    analyzer = run(3, others=[Clip()], loss=with_b(lambda b: 1e6 * b))
    assert causes(analyzer) == {"exploding": ("b",)}
    assert analyzer.export_for_visualization()["parameters"]["b"]["update_norm"] == pytest.approx(
        [0.1] * 3, rel=1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_minibatch_noise_is_no_finding(seed):
    rng = np.random.default_rng(seed)
    analyzer, values = GradientFlowAnalyzer(), [np.array([1.0, -2.0]), np.array([3.0])]
    for _ in range(60):
        grads = [value + rng.normal(size=value.shape) for value in values]
        analyzer.record_step(grads, [-0.1 * grad for grad in grads], parameters=values)
        values = [value - 0.1 * grad for value, grad in zip(values, grads, strict=True)]
    assert causes(analyzer) == {}


@pytest.mark.parametrize(
    ("metrics", "cause", "advice"),
    [
        ({"inner_residual": 2.0, "solve_residual": 1e-6}, "inner_residual", "biased"),
        ({"inner_residual": 1e-5, "solve_residual": 0.4}, "solve_residual", "method's steps"),
        ({"solve_residual": 30.0}, "solve_residual", "step_size"),
        ({"direct_norm": 1.0, "indirect_norm": 0.0}, "no_indirect_gradient", "inner loss uses"),
    ],
)
def test_bilevel_advice(metrics, cause, advice):
    stats = run(5, metrics=metrics).get_stats()
    assert [finding.cause for finding in stats.findings] == [cause]
    assert advice in str(stats)
    assert {name: getattr(stats, name) for name in metrics} == metrics


def test_a_step_that_raised_is_reported():
    flow = cb.GradientFlow()
    with pytest.raises(NonFiniteError):
        Run([flow]).fit([BATCH], [BATCH, BATCH * math.nan], steps=5, progress=False)
    assert "arose in the validation batch" in flow.analyzer.get_stats().findings[0].message


def test_each_level_needs_its_own():
    flow = cb.GradientFlow()
    Run(inner=[flow]).one()
    assert flow.analyzer.step_count() == 2
    with pytest.raises(BoatError, match="one of its own"):
        Run([flow])


@pytest.mark.filterwarnings("error")
def test_the_export_is_bounded_json_of_equal_lengths():
    analyzer = GradientFlowAnalyzer(max_history=3)
    for value in (1.0, 1.0, 1e200, math.nan):
        analyzer.record_step({"a": np.full(4, value), "unused": None}, {"a": np.ones(4)})
    analyzer.record_step({"a": np.zeros(4), "late": ms.Tensor([3.0, 4.0])})
    export = json.loads(json.dumps(analyzer.export_for_visualization(), allow_nan=False))
    parameters = export.pop("parameters")
    assert {len(s) for group in (export, *parameters.values()) for s in group.values()} == {3}
    assert (analyzer.step_count(), export["steps"]) == (5, [3, 4, 5])
    assert export["gradient_norm"] == [2e200, None, 5]
    assert export["non_finite"] == [False, True, False]
    assert parameters["late"]["gradient_norm"] == [None, None, 5]
    assert analyzer.get_stats().non_finite == ("a",)


def test_lists_take_the_parameters_names_and_are_copied():
    analyzer, gradient = GradientFlowAnalyzer(), np.array([1.0, 0.0])
    analyzer.record_step([gradient], parameters=[ms.Parameter(ms.Tensor([1.0, 1.0]), name="p")])
    gradient[1] = 1.0
    analyzer.record_step({"p": gradient})
    assert analyzer.get_stats().parameters["p"].cosine == pytest.approx(math.sqrt(0.5))


@pytest.mark.parametrize(
    "call",
    [
        lambda analyzer: analyzer.record_step([], []),
        lambda analyzer: analyzer.record_step([1.0], [1.0, 2.0]),
        lambda analyzer: analyzer.record_step({"a": 1.0}, {"b": 1.0}),
        lambda analyzer: analyzer.record_step([np.ones(2)], [np.ones(3)]),
        lambda analyzer: analyzer.record_step(["text"]),
        lambda analyzer: analyzer.plot(),
        lambda analyzer: GradientFlowAnalyzer(max_history=0),
        lambda analyzer: Thresholds(exploding=math.nan),
    ],
)
def test_bad_input_is_refused_and_records_nothing(call):
    analyzer = GradientFlowAnalyzer()
    with pytest.raises(BoatError):
        call(analyzer)
    assert str(analyzer.get_stats()) == "No step has been recorded."


@pytest.mark.filterwarnings("error")
def test_the_plot_draws_the_series_and_keeps_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    analyzer = run(5, metrics={"inner_residual": 0.5, "direct_norm": 0.0, "indirect_norm": 1.0})
    analyzer.record_step({r"_$\bad{$": math.inf, "w": np.zeros(2)})
    figure = analyzer.plot(tmp_path / "flow.png")
    assert len(figure.axes) == 5
    assert figure.axes[0].lines[1].get_ydata()[:2] == pytest.approx([3, 2.7])
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")
