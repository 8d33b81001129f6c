"""Methods with the optimizers' other features, and what is refused."""

import copy

import numpy as np
import pytest
from mindspore import nn, ops
from support import method_rules as rules
from support.method_rules import OTHER_VAL, RATE, STEPS, TRAIN, VAL, X0, Y0, build
from support.problems import Holder, central_difference, flat

import boat_ms as boat
from boat_ms import methods as m
from boat_ms.methods import _options, _registry

SINGLE_LOOP = [m.SOBA, m.DM, m.F2SA, m.VSO, m.VFO, m.MESO, m.PGDO, m.GAFFO]
IMPLICIT = [m.CG, m.Neumann, m.MINRES, m.Nystrom, m.AmIGO, m.IGA]


def name(method):
    parts = [name(part) for part in method.options().values() if isinstance(part, m.Method)]
    return "-".join([type(method).__name__, *parts])


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=5e-6)


def fit(batch, hyper, model):
    return 0.5 * ((batch[0] @ model.y + model.bias - batch[1]) ** 2).mean()


def maml(method, *, head_only=False, **options):
    model = Holder(y=Y0, bias=[0.3])
    stock = nn.SGD([model.y] if head_only else model.trainable_params(), RATE)
    inner = boat.InnerOptimizer(model, fit, stock, **{"steps": STEPS, "check": False} | options)
    descent = nn.SGD(model.trainable_params(), 0.1)
    return boat.OuterOptimizer(model, fit, descent, inner, method=method)


def mixture(batch, hyper, model):
    train, val, weight = batch
    return rules.inner_loss(train, hyper, model) + weight * rules.outer_loss(val, hyper, model)


PAIRS = [(TRAIN, VAL), (VAL, OTHER_VAL), (TRAIN, TRAIN), (OTHER_VAL, TRAIN)]


@pytest.mark.parametrize(
    "method",
    [
        m.PTT(),
        m.PTT(m.IAD(m.IMAML(solver=m.CG(2, 0.0)))),
        m.GDA(loss=mixture),
        m.IAD(m.FirstOrder()),
        m.IAD(m.Reptile()),
        m.Forward(),
        m.FD(radius=0.1),
        m.IGA(),
        m.MINRES(2, 0.0),
        m.Nystrom(2, rho=0.5),
    ],
    ids=name,
)
def test_tasks_give_the_mean_of_their_hypergradients(method):
    outer = build(method)
    alone = np.mean([flat(outer.hypergradient(*pair)) for pair in PAIRS], axis=0)
    train, val = zip(*PAIRS, strict=True)
    close(flat(outer.hypergradient(boat.Tasks(train), boat.Tasks(val))), alone)
    columns = ([np.stack(part) for part in zip(*side, strict=True)] for side in (train, val))
    close(flat(outer.hypergradient(*(boat.Tasks.stacked(tuple(c)) for c in columns))), alone)


def test_those_tasks_differ_in_their_worst_iterate():
    memory = {}
    for pair in PAIRS:
        rules.nested(rules.alternating, ptt=True)(*rules.numpy_losses(*pair), X0, Y0, memory, 0)
    assert len(set(memory["judged"])) > 1


def test_a_mixture_that_reads_its_data_is_refused_under_tasks():
    def branching(batch, hyper, model):
        return mixture(batch, hyper, model) * (2 if batch[0][1].sum() > 0 else 1)

    tasks = boat.Tasks([TRAIN, VAL])
    with pytest.raises(ValueError, match="on the host"):
        build(m.GDA(loss=branching)).step(tasks, tasks)


def ceiling(batch, hyper, model):
    return model.y - hyper.x


@pytest.mark.parametrize("method", [m.GDA(loss=mixture), m.GAFFO(constraints=ceiling)], ids=name)
def test_a_users_function_passes_the_self_check_and_runs_eagerly(method):
    checked, eager = build(method, steps=1, check=True), build(method, steps=1, mode="eager")
    got, want = (flat(outer.hypergradient(TRAIN, VAL)) for outer in (eager, checked))
    np.testing.assert_allclose(got, want, atol=1e-4)  # eager second derivatives are differences


def test_fresh_batches_reach_both_copies_and_a_users_mixture():
    batches = [TRAIN, OTHER_VAL, VAL]
    fs, F = [rules.numpy_losses(batch)[0] for batch in batches], rules.numpy_losses()[1]

    def gradient(method):
        outer = build(method)
        outer.fit(batches, [VAL], steps=1, inner_batches="fresh", progress=False)
        return flat(outer.grads)

    y = rules.descend([rules.mix(1, f, 0.5, F) for f in fs], X0, Y0)[-1]
    gap = rules.dx(fs[-1], X0, y) - rules.dx(fs[-1], X0, rules.descend(fs, X0, Y0)[-1])
    close(gradient(m.F2SA(penalty=2.0)), rules.dx(F, X0, y) + 2 * gap)
    want = rules.unrolled()([rules.mix(1, f, 0.5, F) for f in fs], F, X0, [Y0], {}, 0)
    close(gradient(m.GDA(loss=mixture, decay=1.0)), want)


def test_a_users_function_is_traced_once_though_its_weight_changes():
    calls = []

    class Counted:
        def __call__(self, batch, hyper, model):
            calls.append(None)
            return mixture(batch, hyper, model)

    outer = build(m.GDA(loss=Counted()))
    outer.step(TRAIN, VAL)
    first = len(calls)
    outer.step(TRAIN, VAL)
    assert len(calls) == first
    outer.recompile()
    outer.step(TRAIN, VAL)
    assert len(calls) > first


class Watcher(boat.Callback):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def call(self, **kwargs):
        self.steps += 1


@pytest.mark.parametrize(
    ("method", "steps"),
    [
        (m.GDA(m.DI(m.PTT())), STEPS),
        (m.DM(mu=0.5), STEPS),
        (m.VSO(), STEPS),
        (m.GAFFO(), STEPS),
        (m.VFO(), 1),
    ],
    ids=lambda value: name(value) if isinstance(value, m.Method) else "",
)
def test_inner_callbacks_fire_once_a_step_and_change_nothing(method, steps):
    watcher, onlooker = Watcher(), Watcher()
    plain, watched = build(method), build(copy.deepcopy(method), callbacks=[watcher])
    watched = boat.OuterOptimizer(
        watched.model,
        rules.outer_loss,
        watched.optimizer,
        watched.inner,
        method=watched.method,
        callbacks=[onlooker],
    )
    for outer in plain, watched:
        outer.step(TRAIN, VAL)
        outer.step(TRAIN, VAL)
    close(flat(watched.grads), flat(plain.grads))
    assert (watcher.steps, onlooker.steps) == (2 * steps, 2)


@pytest.mark.parametrize(
    "method",
    [m.GDA(), m.SOBA(), m.F2SA(), m.VSO(), m.VFO(), m.PGDO(gamma_init=0.5, penalty="gradient")],
    ids=name,
)
def test_weight_decay_counts_as_part_of_the_inner_loss(method):
    def penalised(batch, hyper, model):
        return rules.inner_loss(batch, hyper, model) + 0.2 * (model.y * model.y).sum()

    decayed = build(method, optimizer=lambda y: nn.SGD(y, RATE, weight_decay=0.4), steps=1)
    hyper, model = Holder(x=X0), Holder(y=Y0)
    inner = boat.InnerOptimizer(model, penalised, nn.SGD([model.y], RATE), steps=1, check=False)
    descent = nn.SGD([hyper.x], rules.OUTER_RATE)
    explicit = boat.OuterOptimizer(hyper, rules.outer_loss, descent, inner, method=method)
    for outer in decayed, explicit:
        for _ in range(3):
            outer.step(TRAIN, VAL)
    close(flat([decayed.model.x, decayed.inner.model.y]), flat([hyper.x, model.y]))


def test_aggregation_leaves_decoupled_weight_decay_to_the_optimizer():
    def convex(batch, hyper, model):
        return mixture((*batch[:2], batch[2] / (1 - batch[2])), hyper, model) * (1 - batch[2])

    def adamw(y):
        return nn.AdamWeightDecay(y, 0.05, weight_decay=2.0)

    built_in, own = (build(m.GDA(loss=loss), optimizer=adamw, steps=2) for loss in (None, convex))
    close(flat(built_in.hypergradient(TRAIN, VAL)), flat(own.hypergradient(TRAIN, VAL)))


def test_estimates_agree_at_an_active_inner_constraint():
    def settled(method, outer_steps):
        outer = build(method, constraints=boat.Box(low=-0.1))
        outer.set_lr(0.0)
        for _ in range(outer_steps):
            outer.step(TRAIN, VAL)
        return flat(outer.grads)

    f, F = rules.numpy_losses()

    def solution(x):
        y = Y0
        for _ in range(100):
            y = np.maximum(y - RATE * rules.dy(f, x, y), -0.1)
        return y

    assert 0 < np.sum(solution(X0) == -0.1) < 3
    want = central_difference(lambda x: F(x, solution(x)), X0)
    close(settled(m.SOBA(), 30), want)
    close(settled(m.AmIGO(m.CG(1)), 30), want)
    np.testing.assert_allclose(settled(m.F2SA(penalty=500.0), 30), want, atol=5e-4)


@pytest.mark.parametrize(
    ("method", "same"),
    [(m.Forward(), m.Unroll()), (m.FD(radius=0.1), m.Unroll(truncate=1))],
    ids=name,
)
def test_a_learned_rate_under_momentum(method, same):
    def hypergradient(method):
        hyper, model = Holder(x=X0, rate=0.2), Holder(y=Y0)
        stock = nn.Momentum([model.y], 1.0, 0.5)
        inner = boat.InnerOptimizer(
            model, rules.inner_loss, stock, steps=2, learning_rate=hyper.rate, check=False
        )
        descent = nn.SGD(hyper.trainable_params(), 0.1)
        outer = boat.OuterOptimizer(hyper, rules.outer_loss, descent, inner, method=method)
        return flat(outer.hypergradient(TRAIN, VAL))

    want = hypergradient(same)
    assert abs(want[-1]) > 1e-3
    close(hypergradient(method), want)


def test_forward_mode_refuses_a_rate_for_each_entry():
    hyper, model = Holder(x=X0), Holder(y=Y0)
    inner = boat.InnerOptimizer(
        model, rules.inner_loss, nn.SGD([model.y]), learning_rate=lambda h: [ops.sigmoid(h.x)]
    )
    outer = boat.OuterOptimizer(hyper, rules.outer_loss, nn.SGD([hyper.x]), inner, method="forward")
    with pytest.raises(ValueError, match="one number"):
        outer.step(TRAIN, VAL)


def numpy_fit(batch, y, bias):
    return 0.5 * np.mean((batch[0] @ y + bias - batch[1]) ** 2)


def test_imaml_with_a_shared_head_is_the_gradient_of_the_proximal_solution():
    def judged(x):
        A, b = TRAIN
        y = np.linalg.solve(A.T @ A / 8 + 2 * np.eye(3), A.T @ (b - x[3]) / 8 + 2 * x[:3])
        return numpy_fit(VAL, y, x[3])

    outer, x = maml(boat.IMAML(proximal=2.0), head_only=True, steps=40), np.append(Y0, 0.3)
    close(flat(outer.hypergradient(TRAIN, VAL)), central_difference(judged, x))
    close(outer.evaluate(TRAIN, VAL), [judged(x)])


def test_first_order_and_reptile_on_a_shared_model():
    x = y = np.append(Y0, 0.3)
    for _ in range(STEPS):
        y = y - RATE * central_difference(lambda y: numpy_fit(TRAIN, y[:3], y[3]), y)
    slope = central_difference(lambda y: numpy_fit(VAL, y[:3], y[3]), y)
    close(flat(maml(boat.FirstOrder()).hypergradient(TRAIN, VAL)), slope)
    close(flat(maml(m.IAD(boat.FirstOrder())).hypergradient(TRAIN, VAL)), slope)
    close(flat(maml(boat.Reptile()).hypergradient(TRAIN, VAL)), x - y)


def test_evaluation_never_trains_on_the_validation_batch():
    close(build(m.GDA()).evaluate(TRAIN, VAL), build(None).evaluate(TRAIN, VAL))


def test_zero_gradients_give_zero():
    def nothing(batch, hyper, model):
        return (hyper.x * model.y * model.y).sum() * 0

    for method in m.FD(), m.IGA(), m.VFO(), m.DM(line_search=True), m.AmIGO(m.CG(1)):
        hyper, model = Holder(x=X0), Holder(y=Y0)
        inner = boat.InnerOptimizer(model, nothing, nn.SGD([model.y]), steps=1, check=False)
        outer = boat.OuterOptimizer(hyper, nothing, nn.SGD([hyper.x]), inner, method=method)
        outer.step(None, None)
        assert not flat(outer.grads).any()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: m.GDA(m.DM()), "rule of its own"),
        (lambda: m.PTT(m.VFO()), "rule of its own"),
        (lambda: m.PTT(m.GDA(m.PTT())), "twice"),
        (lambda: m.DI(m.PTT(m.IAD())), "both choose"),
        (lambda: m.IAD(m.DI()), "both choose"),
        (lambda: m.PTT(m.CG), "method object"),
        (lambda: m.IMAML(solver=m.Unroll()), "implicit method"),
        (lambda: m.AmIGO(m.AmIGO()), "already"),
        (lambda: m.AmIGO(m.Nystrom()), "overshoots"),
        *(
            (lambda cls=cls: build(cls(), optimizer=nn.Adam), "Give `lr`")
            for cls in (m.F2SA, m.VSO, m.MESO, m.PGDO, m.GAFFO)
        ),
        (lambda: m.GDA(alpha=1.5), "alpha must be at most 1"),
        (lambda: m.GDA(decay=0), "decay must be finite and above 0"),
        (lambda: m.DM(strategy="s3"), "mu"),
        (lambda: m.DM(mu=0.5, strategy="s4"), "'s1' or 's2' or 's3'"),
        (lambda: m.PGDO(gamma_init=0, gamma_max=0), "ignores the inner loss"),
        (lambda: m.F2SA(penalty=1e4), "max_penalty"),
        (lambda: build(m.FirstOrder()), "no parameter is held by both"),
        (lambda: build(m.PTT(m.Reptile())), "no parameter is held by both"),
        (lambda: build(m.IMAML()), "no parameter is held by both"),
        (lambda: build(m.IAD(m.Unroll(truncate=1))), "truncation"),
        (lambda: build(m.IAD(m.CG())), "IMAML"),
        (lambda: build(m.Forward(max_size=2)), "3 outer numbers"),
        (lambda: build(m.PTT(), steps=0), "at least one inner step"),
        (lambda: build(m.PGDO(penalty="gradient"), constraints=boat.Positive()), "constraints"),
        (lambda: maml(m.DI()), "learned already"),
        (lambda: maml(m.FD()), "only the last"),
        (lambda: maml(m.ALTO()), "FirstOrder"),
        (lambda: maml(m.Reptile(), head_only=True), "never move"),
        (lambda: maml(m.BoatGAFFO(), head_only=True), "shapes"),
        *((lambda cls=cls: maml(cls()), "initialisation") for cls in SINGLE_LOOP + IMPLICIT),
        *((lambda cls=cls: build(cls(), warm_start=False), "warm_start") for cls in SINGLE_LOOP),
    ],
)
def test_nonsense_is_refused_when_built(make, reason):
    with pytest.raises(boat.BoatError, match=reason):
        make()


@pytest.mark.parametrize("cls", [*SINGLE_LOOP, m.AmIGO, m.DI])
def test_a_method_with_a_memory_refuses_tasks(cls):
    with pytest.raises(ValueError, match="Tasks are new"):
        build(cls()).step(boat.Tasks([TRAIN]), boat.Tasks([VAL]))


def test_alto_refuses_an_outer_loss_that_does_not_read_x():
    def blind(batch, hyper, model):
        return model.y.sum()

    given = build(None)
    outer = boat.OuterOptimizer(given.model, blind, given.optimizer, given.inner, method="alto")
    with pytest.raises(ValueError, match="always be zero"):
        outer.step(TRAIN, VAL)


def test_a_bad_projection_is_named_and_changes_nothing():
    def bad(parameters):
        ops.assign(parameters[0], parameters[0] * 0)
        return [parameters[0][:1]]

    outer = build(m.BoatGAFFO(projection=bad))
    with pytest.raises(ValueError, match=r"shapes \[\(3,\)\]"):
        outer.step(TRAIN, VAL)
    close(flat([outer.inner.model.y]), Y0)


@pytest.mark.parametrize("cls", sorted(set(map(m.lookup, m.names())), key=lambda c: c.__name__))
def test_every_option_is_checked_when_built_and_before_each_step(cls):
    shapes = ((3,),)
    shared = cls in (m.FirstOrder, m.Reptile, m.IMAML)
    sizes = {"shared_size": 3 * shared, "outer_shapes": shapes, "inner_shapes": shapes}
    setup = m.Setup(3, True, shared, False, False, False, False, 3, 3, **sizes)
    cls().check(setup)
    for option in cls().options():
        for bad in -1, float("nan"), "text":
            with pytest.raises(boat.BoatError, match=option):
                cls(**{option: bad})
            method = cls()
            setattr(method, option, bad)
            with pytest.raises(boat.BoatError, match=option):
                _options.verify(method, setup)


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(_registry, "_METHODS", dict(_registry._METHODS))


def test_methods_by_name(registry):
    @m.register
    class Mine(m.Unroll):
        pass

    assert type(build("MINE").method) is Mine
    assert build("ns").method == m.Neumann()
    with pytest.raises(ValueError, match="Did you mean 'Neumann'"):
        build("Newmann")
    with pytest.raises(ValueError, match="built-in"):
        m.register(Mine, name="cg")
    with pytest.raises(TypeError, match="subclass"):
        m.register(Mine())
    assert m.lookup("cg") is m.CG


def test_a_nested_method_that_takes_other_steps_is_told():
    class Rogue(m.Unroll):
        def hypergradient(self, problem, state):
            return m.Estimate(problem.x, problem.solve(loss=lambda f: 2 * f))

    with pytest.raises(RuntimeError, match="dynamics"):
        build(m.PTT(Rogue())).step(TRAIN, VAL)
