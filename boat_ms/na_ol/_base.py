"""What the built-in hypergradient operations have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from boat_ms._compat import by_hand
from boat_ms._compat.builtin import Builtin
from boat_ms.na_ol.hyper_gradient import HyperGradient


class Approximation(Builtin, HyperGradient):
    def __init__(
        self,
        ll_objective: Callable[..., Any],
        ul_objective: Callable[..., Any],
        ul_model: Any,
        ll_model: Any,
        ll_var: list[Any],
        ul_var: list[Any],
        solver_config: dict[str, Any],
    ) -> None:
        variables = list(ll_var), list(ul_var)
        super().__init__(ll_objective, ul_objective, ul_model, ll_model, *variables, solver_config)
        self._configure(solver_config)
        self._by_hand = by_hand.ByHand(self)

    def compute_gradients(
        self,
        ll_feed_dict: Any,
        ul_feed_dict: Any,
        auxiliary_model: Any = None,
        max_loss_iter: int = 0,
        hyper_gradient_finished: bool = False,
        next_operation: str | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Join a chain; as its last, add the hypergradient to the upper variables' ``.grad``.

        It differentiates the steps that a lower dynamics with the same ``solver_config`` has just
        taken. If there are none, it takes those of ``gm_op`` itself.

        Args:
            ll_feed_dict: The lower loss's feed.
            ul_feed_dict: The upper loss's feed.
            auxiliary_model: None or the lower model.
            max_loss_iter: Not used: PTT finds its step itself.
            hyper_gradient_finished: Passed on.
            next_operation: The name of the next operation, or None for the last.
            **kwargs: What the operation before returned.

        Returns:
            The keywords for the next operation. The last returns
            ``{"upper_loss": float, "hyper_gradient_finished": True}``.
        """
        by_hand.require_own_model(self, auxiliary_model)
        chain = (*kwargs.get("chain", ()), self)
        if next_operation is None:
            loss = self._by_hand.differentiate(chain, ll_feed_dict, ul_feed_dict)
            return {"upper_loss": loss, "hyper_gradient_finished": True}
        return kwargs | {
            "ll_feed_dict": ll_feed_dict,
            "ul_feed_dict": ul_feed_dict,
            "auxiliary_model": auxiliary_model,
            "max_loss_iter": max_loss_iter,
            "hyper_gradient_finished": hyper_gradient_finished,
            "chain": chain,
        }
