"""Every method, and every combination of BOAT's, against a NumPy statement of its rule."""

import copy
import itertools

import numpy as np
import pytest
from mindspore import ops
from support import method_rules as rules
from support.method_rules import OTHER_VAL, OUTER_RATE, TRAIN, VAL, X0, Y0, build, nested
from support.problems import flat

import boat_ms as boat
from boat_ms import methods as m

CG, NS = m.CG(2, 0.0), m.Neumann(2, 0.2)
WEIGHTS = [0.4, 0.2, 0.1]
FINISHERS = {
    "RAD": (m.Unroll(), rules.unrolled(), {}),
    "RGT": (m.Unroll(truncate=2), rules.unrolled(2), {}),
    "CG": (CG, rules.implicit(rules.cg), {}),
    "NS": (NS, rules.implicit(rules.neumann), {}),
    "FD": (m.FD(radius=0.1), rules.darts, {}),
    "IGA": (m.IGA(damping=0.01), rules.iga, {}),
    "IAD": (m.IAD(), rules.maml, {"iad": True}),
    "IAD+FOA": (m.IAD(m.FirstOrder()), rules.first_order, {"iad": True}),
    **{
        f"IAD+{name}": (
            m.IAD(m.IMAML(proximal=0.7, solver=solver)),
            rules.implicit(solve),
            {"iad": True, "proximal": 0.7},
        )
        for name, solver, solve in [("CG", CG, rules.cg), ("NS", NS, rules.neumann)]
    },
}


def combinations():
    for name, gda, di, ptt in itertools.product(FINISHERS, *[[False, True]] * 3):
        method, finish, options = FINISHERS[name]
        if di and "iad" in options:
            continue
        method = m.PTT(method) if ptt else method
        method = m.DI(method, lr=0.5) if di else method
        method = m.GDA(method, alpha=0.4, decay=0.5) if gda else method
        rule = nested(finish, weights=WEIGHTS if gda else None, di=di, ptt=ptt, **options)
        yield "+".join(["GDA"] * gda + ["DI"] * di + ["PTT"] * ptt + [name]), (method, rule)


def own_mixture(batch, hyper, model):
    train, val, weight = batch
    inner, outer = rules.inner_loss(train, hyper, model), rules.outer_loss(val, hyper, model)
    return (1 - weight * weight) * inner + weight * weight * outer


def plain_mixture(batch, hyper, model):
    return own_mixture((batch[0], batch[1], batch[2] ** 0.5), hyper, model)


def limits(batch, hyper, model):
    return ops.stack([(model.y * model.y).sum() - hyper.x[0], model.y[1] - hyper.x[2] + 1])


def numpy_limits(x, y):
    return np.array([y @ y - x[0], y[1] - x[2] + 1])


def clipped(parameters):
    return [ops.clamp(q, -0.2, 0.2) for q in parameters]


def clip_in_place(parameters):
    ops.assign(parameters[0], clipped(parameters)[0])


def clip(y):
    return np.clip(y, -0.2, 0.2)


DM = {"p": 4.0, "tau": 0.2, "eta": 0.5}
PGDO = {"gamma_init": 0.5, "gamma_max": 1.5, "gamma_steps": 1, "lr": 0.2}
GAFFO = {"penalty": 2.0, "gamma1": 2.0, "gamma2": 0.5, "lr": 0.2}
VSO = {"inner_l2": 0.1, "outer_l2": 0.05, "barrier": 0.3, "offset": 0.2, "decay": 0.5}
HEURISTIC = {"gap_lambda": 2.0, "sigma": 0.1}
CASES = dict(combinations()) | {
    "recompute": (m.Unroll(recompute=True), nested(rules.unrolled())),
    "Forward": (m.Forward(), nested(rules.unrolled())),
    "PTT+IAD+Forward": (m.PTT(m.IAD(m.Forward())), nested(rules.maml, ptt=True, iad=True)),
    "MINRES": (m.MINRES(2, 0.0), nested(rules.implicit(rules.minres))),
    "Nystrom": (m.Nystrom(2, rho=0.5), nested(rules.implicit(rules.nystrom))),
    "AmIGO": (m.AmIGO(NS), nested(rules.implicit(rules.neumann, warm=True))),
    "DI+AmIGO": (m.DI(m.AmIGO(CG), lr=0.5), nested(rules.implicit(rules.cg, warm=True), di=True)),
    "Reptile": (m.IAD(m.Reptile()), nested(rules.reptile, iad=True)),
    "ALTO": (m.ALTO(), nested(rules.alternating)),
    "wrapped the other way round": (
        m.PTT(m.DI(m.GDA(CG, alpha=0.4, decay=0.5), lr=0.5)),
        nested(rules.implicit(rules.cg), weights=WEIGHTS, di=True, ptt=True),
    ),
    "GDA harmonic": (
        m.GDA(alpha=0.6, decay=None),
        nested(rules.unrolled(), weights=[0.6, 0.3, 0.2]),
    ),
    "GDA own loss": (
        m.GDA(alpha=0.8, decay=0.5, loss=own_mixture),
        nested(rules.unrolled(), weights=[0.64, 0.16, 0.04]),
    ),
    "SOBA": (m.SOBA(), rules.multipliers(tau=0, eta=1)),
    "DM+RAD": (m.DM(**DM), rules.multipliers()),
    "DM+CG": (m.DM(**DM, line_search=True), rules.multipliers(search=True)),
    "GDA+DM+CG": (m.DM(**DM, mu=0.8, line_search=True), rules.multipliers(mu=0.8, search=True)),
    **{
        f"GDA+DM+RAD {name}": (
            m.DM(**DM, mu=0.8, strategy=name),
            rules.multipliers(mu=0.8, powers=powers),
        )
        for name, powers in [("s1", (2, 7)), ("s2", (1, 5)), ("s3", (0, 3))]
    },
    "DM own loss": (m.DM(**DM, mu=0.8, loss=plain_mixture), rules.multipliers(mu=0.8)),
    "F2SA": (m.F2SA(penalty=2.0, growth=1.0, max_penalty=3.5), rules.f2sa),
    "VSO": (m.VSO(steps=2, lr=0.2, **VSO), rules.bvfim),
    "VFO": (m.VFO(lr=0.2), rules.bome("gradient")),
    "VFO value": (m.VFO(lr=0.2, barrier="value"), rules.bome("value")),
    "MESO": (m.MESO(penalty=2.0, proximal=0.5, lr=0.2), rules.meha),
    "PGDO": (m.PGDO(**PGDO), rules.pbgd("difference")),
    "PGDO ahead": (m.PGDO(**PGDO, ahead=True), rules.pbgd("difference", ahead=True)),
    "PGDO gradient": (m.PGDO(**PGDO, penalty="gradient"), rules.pbgd("gradient")),
    "GAFFO": (
        m.GAFFO(**GAFFO, constraints=limits, multiplier_lr=0.4, multiplier_bound=0.3),
        rules.gaffa(numpy_limits, 2),
    ),
    "GAFFO unconstrained": (m.GAFFO(**GAFFO), rules.gaffa(lambda x, y: np.zeros(1), 1)),
    "BoatGAFFO": (m.BoatGAFFO(**HEURISTIC, projection=clipped), rules.boat_gaffo(project=clip)),
    "BoatGAFFO sign": (
        m.BoatGAFFO(**HEURISTIC, sign=True, maximize=False, sync=False, projection=clip_in_place),
        rules.boat_gaffo(sign=True, maximize=False, sync=False, project=clip),
    ),
}


def advance(outer):
    outer.step(TRAIN, VAL)
    return np.stack([flat(t) for t in (outer.grads, [outer.model.x], [outer.inner.model.y])])


def expected(rule, steps=3):
    (f, F), x, y, memory, rows = rules.numpy_losses(), X0, Y0, {}, []
    for t in range(steps):
        g, y = rule(f, F, x, y, memory, t)
        x = x - OUTER_RATE * g
        rows.append([g, x, y])
    return np.array(rows), memory


@pytest.mark.parametrize("name", CASES)
def test_follows_its_rule_responds_to_validation_data_and_resumes(name, tmp_path):
    method, rule = CASES[name]
    outer = build(copy.deepcopy(method))
    got = [advance(outer)]
    outer.save(tmp_path / "run.ckpt")
    other = flat(outer.hypergradient(TRAIN, OTHER_VAL))
    got += [advance(outer), advance(outer)]
    np.testing.assert_allclose(got, expected(rule)[0], rtol=1e-4, atol=5e-6)

    # Reptile has no use for validation data, and ALTO none here, where dF/dx does not read it.
    # PGDO sees it through y, one step later.
    if name not in ("Reptile", "ALTO", "PGDO", "PGDO ahead", "PGDO gradient"):
        assert np.abs(other - got[1][0]).max() > 1e-4
    elif name.startswith("PGDO"):
        outer.load(tmp_path / "run.ckpt")
        outer.step(TRAIN, OTHER_VAL)
        assert np.abs(advance(outer)[0] - got[2][0]).max() > 1e-4

    resumed = build(copy.deepcopy(method))
    resumed.load(tmp_path / "run.ckpt")
    np.testing.assert_array_equal([advance(resumed), advance(resumed)], got[1:])


def test_the_contract_covers_every_built_in_method():
    def kinds(method):
        parts = [part for part in method.options().values() if isinstance(part, boat.Method)]
        return {type(method)}.union(*map(kinds, parts))

    covered = set().union(*(kinds(method) for method, _ in CASES.values()))
    known = {m.lookup(name) for name in m.names()}
    assert covered == {cls for cls in known if cls.__module__.startswith("boat_ms.")}


def test_the_contract_has_a_worst_iterate_at_every_step():
    cases = [rule for name, (_, rule) in CASES.items() if "PTT" in name]
    assert {k for rule in cases for k in expected(rule)[1]["judged"]} == {1, 2, 3}
