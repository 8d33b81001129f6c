"""The problem of l2_per_feature.py, through BOAT's `Problem` and two JSON configurations.

The losses of each iteration are logged beside the plot.
"""

import time
from pathlib import Path

import _common
import l2_per_feature as native
from mindspore import Tensor, nn, ops
from tqdm.auto import trange

import boat_ms as boat

CONFIGS = Path(__file__).parent / "configs"


def upper_loss(feed, upper_model, lower_model):
    return ops.cross_entropy(lower_model(feed["data"]), feed["target"])


def lower_loss(feed, upper_model, lower_model, scale):
    penalty = scale * (ops.exp(upper_model.log) * lower_model.weight**2).sum()
    return upper_loss(feed, upper_model, lower_model) + penalty


def main(argv=None):
    parser = _common.parser(__doc__, "l2_problem")
    parser.add_argument("--config", default=CONFIGS / "l2_boat.json", help="the methods, as JSON")
    args = _common.start(parser, argv)
    sets = native.load(args)
    train, val = ({"data": Tensor(x), "target": Tensor(y)} for x, y in sets[:2])

    lower, upper = nn.Dense(256, 10, "zeros", "zeros"), native.Penalties(256)
    problem = boat.Problem(
        args.config,
        CONFIGS / "l2_losses.json",
        lower_level_model=lower,
        upper_level_model=upper,
        lower_level_opt=nn.SGD(lower.trainable_params(), 0.5, momentum=0.9),
        upper_level_opt=nn.Adam(upper.trainable_params(), 0.1),
        loss_log_path=args.output.with_suffix(".json"),
    )
    begun = time.perf_counter()
    problem.build_ll_solver().build_ul_solver()
    for iteration in (bar := trange(50, unit="step")):
        loss, _ = problem.run_iter(train, val, current_iter=iteration)
        bar.set_postfix(validation=f"{loss:.4f}", refresh=False)
    return native.compare(args, sets, lower, upper, budget=time.perf_counter() - begun)


if __name__ == "__main__":
    main()
