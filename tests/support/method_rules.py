"""Each method's rule in float64 NumPy, with numerical derivatives and no code of the package.

A rule is ``rule(f, F, x, y, memory, t) -> (hypergradient, next y)``; it may write to ``memory``.
"""

import numpy as np
from mindspore import nn, ops
from support.problems import Holder, central_difference

import boat_ms as boat

SIZE, STEPS, RATE, OUTER_RATE = 3, 3, 0.3, 0.2
_random = np.random.default_rng(1)
TRAIN, VAL, OTHER_VAL = ((_random.normal(size=(8, SIZE)), _random.normal(size=8)) for _ in range(3))
X0, Y0 = _random.normal(0, 0.5, size=(2, SIZE))


def inner_loss(batch, hyper, model):
    fit = 0.5 * ((batch[0] @ model.y - batch[1]) ** 2).mean()
    return fit + 0.5 * (ops.exp(hyper.x) * model.y * model.y).sum()


def outer_loss(batch, hyper, model):
    return 0.5 * ((batch[0] @ model.y - batch[1]) ** 2).mean() + 0.1 * (hyper.x * model.y).sum()


def numpy_losses(train=TRAIN, val=VAL):
    def f(x, y):
        return 0.5 * np.mean((train[0] @ y - train[1]) ** 2) + 0.5 * np.exp(x) @ y**2

    def F(x, y):
        return 0.5 * np.mean((val[0] @ y - val[1]) ** 2) + 0.1 * x @ y

    return f, F


def build(method, *, optimizer=None, **options):
    hyper, model = Holder(x=X0), Holder(y=Y0)
    y = model.trainable_params()
    stock = nn.SGD(y, RATE) if optimizer is None else optimizer(y)
    options = {"steps": STEPS, "check": False} | options
    inner = boat.InnerOptimizer(model, inner_loss, stock, **options)
    descent = nn.SGD(hyper.trainable_params(), OUTER_RATE)
    return boat.OuterOptimizer(hyper, outer_loss, descent, inner, method=method)


def _complex_step(function, at):
    return np.array([function(at + 1e-30j * e).imag * 1e30 for e in np.eye(len(at))])


def dx(f, x, y):
    return _complex_step(lambda x: f(x, y + 0j), x)


def dy(f, x, y):
    return _complex_step(lambda y: f(x + 0j, y), y)


def hessian(f, x, y):
    return central_difference(lambda y: dy(f, x, y), y)


def cross(f, x, y):
    return central_difference(lambda x: dy(f, x, y), x)


def mix(a, f, b, F):
    return lambda x, y: a * f(x, y) + b * F(x, y)


def descend(losses, x, y, rate=RATE):
    path = [y]
    for loss in losses:
        path.append(path[-1] - rate * dy(loss, x, path[-1]))
    return path


# Linear solves: solve(H, b, t).


def _krylov(H, b, steps):
    return np.linalg.qr(np.stack([np.linalg.matrix_power(H, i) @ b for i in range(steps)], 1))[0]


def cg(H, b, t):
    Q = _krylov(H, b, 2)
    return Q @ np.linalg.solve(Q.T @ H @ Q, Q.T @ b)


def minres(H, b, t):
    Q = _krylov(H, b, 2)
    return Q @ np.linalg.lstsq(H @ Q, b, rcond=None)[0]


def neumann(H, b, t):
    return 0.2 * sum(np.linalg.matrix_power(np.eye(SIZE) - 0.2 * H, i) @ b for i in range(3))


def nystrom(H, b, t):
    S = np.random.default_rng((0, t)).choice(SIZE, 2, replace=False)
    return np.linalg.solve(H[:, S] @ np.linalg.solve(H[S][:, S], H[S]) + 0.5 * np.eye(SIZE), b)


# Finishers: finish(losses of the steps, F, x, path, memory, t).


def unrolled(last=STEPS):
    def finish(losses, F, x, path, memory, t):
        skip = max(len(losses) - last, 0)
        return central_difference(lambda x: F(x, descend(losses[skip:], x, path[skip])[-1]), x)

    return finish


def maml(losses, F, x, path, memory, t):
    return central_difference(lambda x: F(x, descend(losses, x, x)[-1]), x)


def implicit(solve, warm=False):
    def finish(losses, F, x, path, memory, t):
        H, v = hessian(losses[-1], x, path[-1]), memory.get("v", np.zeros(SIZE))
        v = v + solve(H, dy(F, x, path[-1]) - H @ v, t)
        if warm:
            memory["v"] = v
        return dx(F, x, path[-1]) - cross(losses[-1], x, path[-1]) @ v

    return finish


def darts(losses, F, x, path, memory, t):
    u, f, y = dy(F, x, path[-1]), losses[-1], path[-2]
    e = 0.1 / np.linalg.norm(u)
    return dx(F, x, path[-1]) - RATE * (dx(f, x, y + e * u) - dx(f, x, y - e * u)) / (2 * e)


def iga(losses, F, x, path, memory, t):
    f, y = losses[-1], path[-1]
    slope = dy(f, x, y)
    return dx(F, x, y) - dy(F, x, y) @ slope / (slope @ slope + 0.01) * dx(f, x, y)


def first_order(losses, F, x, path, memory, t):
    return dx(F, x, path[-1]) + dy(F, x, path[-1])


def reptile(losses, F, x, path, memory, t):
    return x - path[-1]


def alternating(losses, F, x, path, memory, t):
    return dx(F, x, path[-1])


def nested(finish, *, weights=None, di=False, ptt=False, iad=False, proximal=0.0):
    def rule(f, F, x, y, memory, t):
        def loss(a):
            return lambda x, y: (1 - a) * f(x, y) + a * F(x, y) + proximal / 2 * (y - x) @ (y - x)

        losses = [loss(a) for a in weights or [0] * STEPS]
        start = x if iad else memory.setdefault("start", y) if di else y
        path = descend(losses, x, start)
        k = 1 + np.argmax([F(x, y) for y in path[1:]]) if ptt else STEPS
        memory.setdefault("judged", []).append(k)
        if di:
            slope = central_difference(lambda z: F(x, descend(losses[:k], x, z)[-1]), start)
            memory["start"] = start - 0.5 * slope
        return finish(losses[:k], F, x, path[: k + 1], memory, t), path[-1]

    return rule


# Single-loop rules. They take the package's inner steps as repeats of the paper's one.


def multipliers(*, mu=0.0, powers=(2, 7), search=False, tau=0.2, eta=0.5):
    def rule(f, F, x, y, memory, t):
        n, v = t + 1, memory.get("v", np.zeros(SIZE))
        m = mu * n ** (-1 / 4)
        psi = mix(1 - m, f, m, F)
        e = RATE * n ** (-tau / 2) * (m ** powers[0] if mu else eta)
        a = n ** (-1.5 * tau) * m ** powers[1] if mu else 1 if search else n**-tau
        for _ in range(STEPS):
            H, g = hessian(psi, x, y), dx(F, x, y) - cross(psi, x, y) @ v
            r = dy(F, x, y) - H @ v
            v, y = v + (r @ r / (r @ H @ r) if search else e) * r, y - RATE * dy(psi, x, y)
        memory["v"] = v
        return a * g, y

    return rule


def f2sa(f, F, x, y, memory, t):
    c = min(2.0 + t, 3.5)
    z = memory["z"] = descend([f] * STEPS, x, memory.get("z", y))[-1]
    y = descend([mix(c, f, 1, F)] * STEPS, x, y, RATE / c)[-1]
    return dx(F, x, y) + c * (dx(f, x, y) - dx(f, x, z)), y


def bvfim(f, F, x, y, memory, t):
    mu, theta, tau, offset = np.array([0.1, 0.05, 0.3, 0.2]) / (1 + 0.5 * t)

    def ridged(x, z):
        return f(x, z) + mu / 2 * z @ z

    z = memory["z"] = descend([ridged] * 2, x, memory.get("z", y), 0.2)[-1]
    V = ridged(x, z) + offset

    def weight(y):
        return tau / max(V - f(x, y), (V - f(x, z)) / 10)

    y = y if f(x, y) < V else z
    for _ in range(STEPS):
        y = y - RATE * (dy(F, x, y) + theta * y + weight(y) * dy(f, x, y)) / (1 + weight(y))
    return dx(F, x, y) + weight(y) * (dx(f, x, y) - dx(f, x, z)), y


def bome(barrier):
    def rule(f, F, x, y, memory, t):
        z = descend([f] * STEPS, x, y, 0.2)[-1]
        dq = np.concatenate([dx(f, x, y) - dx(f, x, z), dy(f, x, y)])
        dF = np.concatenate([dx(F, x, y), dy(F, x, y)])
        phi = 0.5 * (dq @ dq if barrier == "gradient" else f(x, y) - f(x, z))
        step = dF + max(0, (phi - dF @ dq) / (dq @ dq)) * dq
        return step[:SIZE], y - RATE * step[SIZE:]

    return rule


def meha(f, F, x, y, memory, t):
    z = memory.get("z", y)
    for _ in range(STEPS):
        y = y - RATE * (dy(F, x, y) / (2 * max(t, 1) ** 0.25) + dy(f, x, y) - 0.5 * (y - z))
        z = z - 0.2 * (dy(f, x, z) + 0.5 * (z - y))
    memory["z"] = z
    return dx(F, x, y) / (2 * (t + 1) ** 0.25) + dx(f, x, y) - dx(f, x, z), y


def pbgd(penalty, ahead=False):
    def rule(f, F, x, y, memory, t):
        gamma = min(0.5 + t, 1.5)
        z = memory["z"] = descend([f] * STEPS, x, memory.get("z", y), 0.2)[-1]
        y = descend([f] * STEPS, x, y)[-1] if ahead else y

        def total(both):
            x, y = np.split(both, 2)
            P = f(x, y) - f(x, z) if penalty == "difference" else np.sum(dy(f, x, y) ** 2)
            return min(1, 1 / gamma) * (F(x, y) + gamma * P)

        step = central_difference(total, np.concatenate([x, y]))
        return step[:SIZE], y - RATE * step[SIZE:]

    return rule


def gaffa(h, count):
    def rule(f, F, x, y, memory, t):
        z, m = memory.get("z", y), memory.get("m", np.zeros(count))
        for _ in range(STEPS):
            z = z - 0.2 * (dy(lambda x, z, m=m: f(x, z) + m @ h(x, z), x, z) + (z - y) / 2)
            best = np.maximum(0, m + 0.5 * h(x, y))

            def total(every, z=z, best=best):
                x, y, m = np.split(every, [SIZE, 2 * SIZE])
                upper = f(x, y) + best @ h(x, y) - (best - m) @ (best - m) / (2 * 0.5)
                lower = f(x, z) + m @ h(x, z) + (z - y) @ (z - y) / (2 * 2)
                return F(x, y) / (2 * (t + 1) ** 0.25) + upper - lower

            step = central_difference(total, np.concatenate([x, y, m]))
            g, of_y, of_m = np.split(step, [SIZE, 2 * SIZE])
            y, m = y - RATE * of_y, np.clip(m - 0.4 * of_m, 0, 0.3)
        memory.update(z=z, m=m)
        return g, y

    return rule


def boat_gaffo(*, sign=False, maximize=True, sync=True, project=lambda y: y):
    def rule(f, F, x, y, memory, t):
        y = project(x) if sync else y
        y = project(y - RATE * (np.sign(dy(f, x, y)) if sign else dy(f, x, y)))
        b = dy(f, x, y)
        g = dy(F, x, y) / 2 - (dy(f, x, project(y + 0.1 * b)) - b)
        return -g if maximize else g, y

    return rule
