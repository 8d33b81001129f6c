"""Which native method stands for a set of BOAT's operations, and with which options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from boat_ms import methods
from boat_ms.methods import Method
from boat_ms.optimizers._wording import Wording

#: By operation: its settings, as `keys.SECTIONS` names them.
Settings = Mapping[str, Mapping[str, Any]]

#: For a native method that a configuration names, and whose own options it sets.
WORDING_FOR_NATIVE = Wording(
    converge="Raise config['lower_iters'] or the lower rate, or use RAD in config['na_op'].",
    regularise="Add an L2 penalty to the lower loss, or raise config['lower_iters'].",
    prox="set config['inner_options']['prox'] to `boat.L1(...)` or `boat.GroupLasso`",
    reach="Read them in a loss, through its `upper_model` argument.",
)
WORDING = replace(
    WORDING_FOR_NATIVE,
    names={methods.Neumann: "NS"},
    smaller_step="NS steps by the lower learning rate: give config['lower_level_opt'] a rate of "
    "{step:.2g} or less, or use CG in config['na_op'].",
)


class Context(NamedTuple):
    """What the translation needs beyond the operations' own settings."""

    steps: int
    #: The lower learning rate, if NS is among the operations.
    rate: float | None
    #: The user's ``gda_loss``, as a native method takes it.
    mixture: Callable[..., Any] | None


def lower_steps(names: Collection[str], wanted: int) -> int:
    """MESO and ALTO take one lower step for each upper one, whatever ``lower_iters`` says."""
    return 1 if "MESO" in names or "ALTO" in names else wanted


def translate(settings: Settings, given: Method | None, context: Context) -> Method:
    """The method for these operations. ``given`` is a native one that the user named."""
    for name, build in _FIRST_ORDER.items():
        if name in settings:
            return build(**settings[name])
    if "DM" in settings:
        return _dm(settings, context)
    method = _finisher(settings, context) if given is None else given
    if "PTT" in settings:
        method = methods.PTT(method)
    if "IAD" in settings:
        method = methods.IAD(method)
    if "DI" in settings:
        method = methods.DI(method, lr=settings["DI"]["lr"])
    if "GDA" in settings:
        alpha, decay = settings["GDA"]["alpha_init"], settings["GDA"]["alpha_decay"]
        method = methods.GDA(method, alpha=alpha, decay=decay, loss=context.mixture)
    return method


def _finisher(settings: Settings, context: Context) -> Method:
    solver: methods.Implicit | None = None
    if "CG" in settings:
        solver = methods.CG(settings["CG"]["k"], settings["CG"]["tolerance"])
    if "NS" in settings:
        solver = methods.Neumann(settings["NS"]["k"], context.rate, tol=settings["NS"]["tolerance"])
    if solver is not None and "IAD" in settings:
        return methods.IMAML(proximal=settings["IAD"]["rho"], solver=solver)
    if solver is not None:
        return solver
    if "FD" in settings:
        return methods.FD(radius=settings["FD"]["r"])
    if "IGA" in settings:
        return methods.IGA()
    if "FOA" in settings:
        return methods.FirstOrder()
    if "RGT" in settings:
        return methods.Unroll(context.steps - settings["RGT"]["truncate_iter"])
    return methods.Unroll()


def _dm(settings: Settings, context: Context) -> Method:
    own = settings["DM"]
    options = {"tau": own["tau"], "line_search": "CG" in settings}
    if "GDA" not in settings:
        return methods.DM(eta=own["eta0"], **options)
    mixing = {"mu": own["mu0"], "p": own["p"], "strategy": own["strategy"]}
    return methods.DM(loss=context.mixture, **mixing, **options)


def _vso(**own: Any) -> Method:
    return methods.VSO(
        steps=own["z_loop"],
        lr=own["z_lr"],
        # BOAT weights the squared norm, and the paper half of it.
        inner_l2=2 * own["ll_l2_reg"],
        outer_l2=2 * own["ul_l2_reg"],
        barrier=own["ul_ln_reg"],
        decay=own["reg_decay"],
    )


def _vfo(eta: float | None, u1: float | None, y_hat_lr: float) -> Method:
    if eta is None and u1 is not None:
        return methods.VFO(eta=u1, barrier="value", lr=y_hat_lr)
    return methods.VFO(eta=eta or 0.5, lr=y_hat_lr)


def _meso(**own: Any) -> Method:
    return methods.MESO(penalty=own["c0"], proximal=own["gamma_1"], lr=own["eta"])


def _pgdo(**own: Any) -> Method:
    return methods.PGDO(
        gamma_init=own["gamma_init"],
        gamma_max=own["gamma_max"],
        gamma_steps=own["gamma_argmax_step"],
        penalty=own["penalty"],
        lr=own["y_hat_lr"],
        ahead=own["updata_y_ahead"],
    )


def _gaffo(**own: Any) -> Method:
    return methods.BoatGAFFO(
        gap_lambda=own["gap_lambda"],
        sigma=own["sigma"],
        lr=own["lower_step_size"],
        sign=own["use_sign_lower_step"],
        maximize=own["maximize"],
        sync=own["sync_lower_from_upper"],
        projection=own["projection"],
    )


_FIRST_ORDER: dict[str, Callable[..., Method]] = {
    "VSO": _vso,
    "VFO": _vfo,
    "MESO": _meso,
    "PGDO": _pgdo,
    "ALTO": methods.ALTO,
    "GAFFO": _gaffo,
}
