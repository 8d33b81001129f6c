"""BOAT's ``Problem``, on the native optimizers."""

from __future__ import annotations

import os
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from boat_ms import gm_ol, na_ol
from boat_ms._compat import feeds, files, keys, loss_log, losses, selection, values
from boat_ms._compat.builtin import Builtin, name_of
from boat_ms._compat.custom import Custom
from boat_ms._compat.driver import Driver, held, required
from boat_ms._support.archive import as_path
from boat_ms.errors import BoatRuntimeError, BoatValueError, BoatWarning
from boat_ms.fo_ol._base import FirstOrder
from boat_ms.methods import Method
from boat_ms.optimizers.outer import OuterOptimizer

__all__ = ["Problem"]


class _Losses(list[float]):
    """The upper loss of each batch. As a number, as in ``f"{loss:.4f}"``, it is their mean."""

    def __float__(self) -> float:
        return sum(self) / len(self)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)


class Problem:
    """A bilevel problem described by BOAT's two configurations.

    The page "Moving from BOAT" lists the keys, and where results differ from BOAT's.

    Args:
        config: The methods and their settings, with the models and optimizers: a dict, which is
            kept as ``boat_configs`` and may be edited until the solvers are built, or a JSON file.
        loss_config: The losses, as a dict or a JSON file.
        **entries: More entries for ``config``, such as the models and optimizers.

    Attributes:
        boat_configs: The configuration.
        loss_history: ``{"iter", "ll_loss", "ul_loss"}`` for each iteration.
        loss_log_path: The JSON file that holds ``loss_history``, or None.

    Example:
        >>> import mindspore as ms
        >>> from mindspore import nn
        >>> import boat_ms as boat
        >>> upper, lower = nn.Cell(), nn.Cell()
        >>> upper.x, lower.y = ms.Parameter([0.0], name="x"), ms.Parameter([0.0], name="y")
        >>> def f(feed, upper, lower):
        ...     return ((lower.y - upper.x) ** 2).sum()
        >>> def F(feed, upper, lower):
        ...     return ((lower.y - feed["target"]) ** 2).sum()
        >>> problem = boat.Problem(
        ...     {"gm_op": "NGD", "na_op": "CG", "loss_log_path": None, "verbose": False},
        ...     {"lower_level_loss": {"function": f}, "upper_level_loss": {"function": F}},
        ...     lower_level_model=lower,
        ...     upper_level_model=upper,
        ... )
        >>> _ = problem.build_ll_solver(nn.SGD([lower.y], 0.4))
        >>> _ = problem.build_ul_solver(nn.SGD([upper.x], 0.4))
        >>> for t in range(10):
        ...     loss, seconds = problem.run_iter({}, {"target": 3.0}, current_iter=t)
        >>> round(float(upper.x), 3)
        3.0
    """

    def __init__(
        self,
        config: dict[str, Any] | str | os.PathLike[str],
        loss_config: dict[str, Any] | str | os.PathLike[str],
        **entries: Any,
    ) -> None:
        given = files.as_dict("config", config)
        self._loss_config = files.as_dict("loss_config", loss_config)
        self.boat_configs: dict[str, Any] = {**given, **entries}
        self._warned: set[str] = set()
        self._check_keys()
        self._ll_loss = losses.load(self._loss_config, "lower_level_loss")
        self._ul_loss = losses.load(self._loss_config, "upper_level_loss")
        self.boat_configs["gda_loss"] = self._gda_loss()
        # Only now, so that a refused configuration stays as it was.
        given.update(self.boat_configs)
        self.boat_configs = given
        for key in "lower_level_var", "upper_level_var":
            if hasattr(given.get(key), "__next__"):
                given[key] = list(given[key])
        self.loss_log_path = keys.setting(given, "loss_log_path")
        self.loss_history: list[dict[str, Any]] = []
        self._log = loss_log.LossLog()
        self._track_opt_traj = self._left_grads = False
        self._parts: SimpleNamespace | None = None
        self._driver: Driver | None = None
        self._custom: Custom | None = None
        self._ll_solver: Any = None
        self._ul_solver: Any = None
        self._fo_op_solver: Any = None

    @property
    def optimizer(self) -> OuterOptimizer:
        """The native optimizer that does the work, for ``save``, ``load`` or ``set_lr``."""
        if self._driver is None:
            raise BoatRuntimeError(
                "There is no native optimizer: the solvers are not built yet, or `fo_op` is an "
                "operation of your own."
            )
        return self._driver.outer

    def build_ll_solver(self, lower_opt: Any = None) -> Problem:
        """Read the configuration and build the lower solver, or the first-order operation.

        Args:
            lower_opt: In place of ``config["lower_level_opt"]``.

        Returns:
            The problem.
        """
        config = self.boat_configs
        self._parts = self._driver = self._custom = None
        self._ll_solver = self._ul_solver = self._fo_op_solver = None
        if lower_opt is not None:
            config["lower_level_opt"] = lower_opt
        self._check_keys()
        config["gda_loss"] = config.get("gda_loss") or self._gda_loss()
        config["ll_opt"] = config.get("lower_level_opt")
        parts, steps = self._gather(), keys.setting(config, "lower_iters")
        if not selection.resolve(config, "fo_op"):
            self.check_status()
            shared = {key: value for key, value in vars(parts).items() if "_var" not in key}
            self._ll_solver = gm_ol.makes_functional_dynamical_system(
                selection.listed(config, "gm_op"), lower_loop=steps, **shared
            )
        elif config.get("upper_level_opt") is not None:  # else `build_ul_solver` may bring it
            self._build_first_order(parts)
        self._parts = parts
        return self

    def build_ul_solver(self, upper_opt: Any = None) -> Problem:
        """Build the upper solver, after :meth:`build_ll_solver`.

        Args:
            upper_opt: In place of ``config["upper_level_opt"]``.

        Returns:
            The problem.
        """
        config, parts = self.boat_configs, self._parts
        replaced = upper_opt is not None and upper_opt is not config.get("upper_level_opt")
        if replaced:
            config["upper_level_opt"] = upper_opt
        if parts is None:
            if not selection.listed(config, "fo_op"):
                raise BoatRuntimeError("Call `build_ll_solver` before `build_ul_solver`.")
        elif self._ll_solver is not None:
            self._check_keys()
            self.check_status()
            self._ul_solver = na_ol.makes_functional_na_operation(
                selection.listed(config, "na_op"), **vars(parts)
            )
            operations = self._ll_solver.gradient_instances + self._ul_solver.gradient_instances
            self._driver = Driver(operations, parts, keys.setting(config, "lower_iters"))
        elif replaced or self._fo_op_solver is None:
            self._build_first_order(parts)
        return self

    def run_iter(
        self, ll_feed_dict: Any, ul_feed_dict: Any, current_iter: int
    ) -> tuple[list[Any], float]:
        """Do one outer iteration, and log both losses after it, on the first batch.

        Args:
            ll_feed_dict: The lower loss's feed; a list of them with ``accumulate_grad`` or
                ``fogo_batch_input``. It is not changed.
            ul_feed_dict: The same for the upper loss.
            current_iter: The iteration, from 0. It drives the methods' schedules.

        Returns:
            The upper loss of each batch, and the seconds taken. With ``return_grad``, the upper
            level does not move, and the list has the hypergradient of each upper variable.
        """
        config, parts = self.boat_configs, self._parts
        if parts is None or (self._driver is None and self._custom is None):
            raise BoatRuntimeError(
                "The solvers are not built. Call `build_ll_solver` and then `build_ul_solver` "
                "before `run_iter`."
            )
        iteration = values.count("current_iter", current_iter)
        holding, verbose = keys.setting(config, "return_grad"), keys.setting(config, "verbose")
        key = "accumulate_grad"
        if self._fo_op_solver is not None:
            key = "fo_ol_batch_input" if config.get("fo_ol_batch_input") else "fogo_batch_input"
        listed = keys.setting(config, key)
        pairs = feeds.pairs(ll_feed_dict, ul_feed_dict, key, listed)
        if (path := self._log_path()) is not None:
            loss_log.prepare(path)
        if holding or self._left_grads:
            for parameter in parts.ul_var:
                parameter.grad = None
        self._left_grads = holding

        began = time.perf_counter()
        results: list[Any] = _Losses(self._step(pairs, iteration, holding, listed))
        if holding:
            results = _mean_grads(parts.ul_var, 1 if self._fo_op_solver is None else len(pairs))
        seconds = time.perf_counter() - began

        if self._driver is not None:
            ll_loss, ul_loss = self._driver.losses(*pairs[0])
        else:
            ll_loss = float(self._ll_loss(pairs[0][0], parts.ul_model, parts.ll_model))
            ul_loss = float(self._ul_loss(pairs[0][1], parts.ul_model, parts.ll_model))
        if verbose:
            print(f"ll_loss: {ll_loss}  ul_loss: {ul_loss}")
        self.save_losses(current_iter=iteration, ll_loss=Tensor(ll_loss), ul_loss=Tensor(ul_loss))
        return results, seconds

    def save_losses(self, current_iter: int, ll_loss: Any, ul_loss: Any) -> None:
        """Add a record to ``loss_history`` and to the log file, where NaN and infinity are null.

        Args:
            current_iter: The iteration.
            ll_loss: The lower loss, as a scalar Tensor or a number.
            ul_loss: The upper loss.
        """
        record = {"iter": int(current_iter), "ll_loss": float(ll_loss), "ul_loss": float(ul_loss)}
        path = self._log_path()
        self.loss_history.append(record)
        if path is not None:
            self._log.update(path, self.loss_history)

    def plot_losses(self) -> None:
        """Write ``loss_curve.png`` beside the log: the lower loss left, the upper right."""
        path = self._log_path()
        folder = Path() if path is None or str(path) == os.devnull else path.parent
        loss_log.plot(self.loss_history, folder / "loss_curve.png")

    def set_track_trajectory(self, track_traj: bool = True) -> None:
        """Accepted for BOAT's programs. Each method keeps what it needs, whatever this says."""
        self._track_opt_traj = values.flag("track_traj", track_traj)

    def check_status(self) -> None:
        """Check that the operations of ``gm_op`` and ``na_op`` and their settings go together.

        Raises:
            AssertionError: If they do not. It is a ``ValueError`` too.
        """
        config = self.boat_configs
        if selection.resolve(config, "fo_op"):
            return
        gm, na = selection.resolve(config, "gm_op"), selection.resolve(config, "na_op")
        selection.check(config, gm, na, keys.setting(config, "lower_iters"))
        names = {name_of(operation) for operation in na}
        if "IAD" in names:
            parts = self._gather()
            selection.check_shapes(parts.ll_var, parts.ul_var)
        self._track_opt_traj |= bool(names & {"RAD", "PTT", "IAD"})

    def _step(
        self, pairs: list[tuple[Any, Any]], iteration: int, holding: bool, listed: bool
    ) -> list[float]:
        driver = self._driver
        if driver is not None and self._parts is not None:
            driver.holding = holding
            if holding:
                _require_held(self._parts.ul_var, driver.outer.trainable_variables())
        if self._custom is not None:
            return [self._custom.step(*pair, iteration, holding=holding) for pair in pairs]
        assert driver is not None
        if isinstance(self._fo_op_solver, Builtin):
            operation: Any = self._fo_op_solver
            return [operation.optimize(*pair, iteration) for pair in pairs]
        if self._fo_op_solver is not None:
            return [driver.step(*pair, iteration) for pair in pairs]
        if listed:
            return driver.step_tasks(pairs, iteration)
        # DM's iterate and DI's start are the methods' own state, which always carries over.
        stateful = bool(driver.names & {"DM", "DI"})
        copied = keys.setting(self.boat_configs, "copy_last_param") and "IAD" not in driver.names
        return [driver.step(*pairs[0], iteration, keep=stateful or copied)]

    def _build_first_order(self, parts: SimpleNamespace) -> None:
        (chosen,) = selection.resolve(self.boat_configs, "fo_op")
        steps = keys.setting(self.boat_configs, "lower_iters")
        if isinstance(chosen, Method):
            self._fo_op_solver, self._driver = chosen, Driver([chosen], parts, steps)
            return
        operation = self._fo_op_solver = chosen(lower_loop=steps, **vars(parts))
        self._driver = getattr(operation, "_driver", None) if issubclass(chosen, Builtin) else None
        own = chosen.optimize is not FirstOrder.optimize
        self._custom = Custom(operation, parts, self._driver) if own else None

    def _gather(self) -> SimpleNamespace:
        """The arguments that every operation gets."""
        config = self.boat_configs
        parts = SimpleNamespace(
            ll_objective=self._ll_loss, ul_objective=self._ul_loss, solver_config=config
        )
        for short, level in ("ll", "lower"), ("ul", "upper"):
            model = required(config, key := f"{level}_level_model")
            if not isinstance(model, nn.Cell):
                raise values.wrong(f"config[{key!r}]", model, "a mindspore.nn.Cell")
            given = config.get(key := f"{level}_level_var")
            if given is None:
                has_optimizer = config.get(f"{level}_level_opt") is not None
                given = held(config, level) if has_optimizer else model.trainable_params()
            chosen = [given] if isinstance(given, Tensor | str | int) else list(given)
            if not all(isinstance(item, Parameter) for item in chosen):
                raise values.wrong(f"config[{key!r}]", given, "a list of Parameters")
            vars(parts).update({f"{short}_model": model, f"{short}_var": chosen})
        return parts

    def _gda_loss(self) -> Any:
        wanted = selection.mentions(self.boat_configs, "gm_op", "GDA")
        if wanted and self._loss_config.get("gda_loss") is not None:
            return losses.load(self._loss_config, "gda_loss")
        return None

    def _check_keys(self) -> None:
        config = self.boat_configs
        for key in keys.TOP:
            keys.setting(config, key)
        classes = selection.known().items()
        built_in = {name: name_of(cls) == name for name, cls in classes}
        for message in keys.unknown(config, self._loss_config, built_in):
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, BoatWarning, stacklevel=3)

    def _log_path(self) -> Path | None:
        return None if self.loss_log_path is None else as_path(self.loss_log_path)


def _require_held(variables: list[Parameter], optimised: list[Parameter]) -> None:
    ids = {id(parameter) for parameter in optimised}
    if missing := [q.name for q in variables if q.requires_grad and id(q) not in ids]:
        raise BoatValueError(
            f"return_grad cannot give the gradients of {missing}, which config['upper_level_opt'] "
            "does not hold. Build it from all of config['upper_level_var']."
        )


def _mean_grads(variables: list[Parameter], count: int) -> list[Tensor]:
    for parameter in variables:
        grad = getattr(parameter, "grad", None)
        if grad is None or count > 1:
            parameter.grad = ops.zeros_like(parameter) if grad is None else grad / count
    return [parameter.grad for parameter in variables]
