"""Boundary control through a physics-informed network.

The inner level trains a network u to solve u'' = 2 on [0, 1], with u(0) and u(1) given by the outer
level. That level wants u to be t². The exact solution is t² + (b - a - 1) t + a for the boundary
values (a, b), so the best ones are (0, 1).
"""

import _common
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from tqdm.auto import tqdm

import boat_ms as boat
from boat_ms import func, plots

POINTS = np.linspace(0, 1, 32, dtype=np.float32)[:, None]


class Boundary(nn.Cell):
    def __init__(self):
        super().__init__()
        self.values = Parameter(Tensor([1.0, -1.0]), name="values")


def physics(t, boundary, u):
    # Each output depends on its own point only, so the gradient of their sum is each one's slope.
    curvature = func.grad(func.grad(u))(t)
    ends = u(Tensor([[0.0], [1.0]])).reshape(2)
    return 0.1 * ops.square(curvature - 2).mean() + ops.square(ends - boundary.values).sum()


def tracking(t, boundary, u):
    return ops.square(u(t) - t**2).mean()


def main(argv=None):
    parser = _common.parser(__doc__, "boundary_control")
    parser.add_argument("--steps", type=_common.positive, default=60, help="outer steps")
    args = _common.start(parser, argv)
    u, boundary = nn.SequentialCell(nn.Dense(1, 16), nn.Tanh(), nn.Dense(16, 1)), Boundary()
    inner = boat.InnerOptimizer(u, physics, boat.LBFGS(u.trainable_params(), max_iter=100))
    sgd = nn.SGD(boundary.trainable_params(), 1.2)
    outer = boat.OuterOptimizer(boundary, tracking, sgd, inner, method=boat.CG(damping=1e-2))

    path = [boundary.values.asnumpy().copy()]
    for _ in tqdm(range(min(args.steps, 20) if args.quick else args.steps), unit="step"):
        outer.step(POINTS, POINTS)
        path.append(boundary.values.asnumpy().copy())

    error = float(np.abs(u(Tensor(POINTS)).asnumpy() - POINTS**2).max())
    print(f"Boundary values: {path[-1][0]:.4f} and {path[-1][1]:.4f}; the best are 0 and 1")
    print(f"Largest distance of u from t²: {error:.4f}")
    series = dict(zip(["u(0)", "u(1)"], np.transpose(path), strict=True))
    plots.curves(series, x=range(len(path)), ylabel="boundary value").savefig(args.output)
    return {"u(0)": float(path[-1][0]), "u(1)": float(path[-1][1]), "error": error}


if __name__ == "__main__":
    main()
