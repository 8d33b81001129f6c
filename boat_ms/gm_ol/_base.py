"""What the built-in lower dynamics have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from boat_ms._compat import by_hand
from boat_ms._compat.builtin import Builtin
from boat_ms.gm_ol.dynamical_system import DynamicalSystem


class Dynamics(Builtin, DynamicalSystem):
    def __init__(
        self,
        ll_objective: Callable[..., Any],
        ul_objective: Callable[..., Any],
        lower_loop: int,
        ul_model: Any,
        ll_model: Any,
        solver_config: dict[str, Any],
    ) -> None:
        super().__init__(ll_objective, ul_objective, lower_loop, ul_model, ll_model, solver_config)
        self._configure(solver_config)
        self._by_hand = by_hand.ByHand(self)

    def optimize(
        self,
        ll_feed_dict: Any,
        ul_feed_dict: Any,
        auxiliary_model: Any = None,
        auxiliary_opt: Any = None,
        current_iter: int = 0,
        next_operation: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Join a chain of lower dynamics; as its last, take the steps on the lower model.

        Args:
            ll_feed_dict: The lower loss's feed.
            ul_feed_dict: The upper loss's feed.
            auxiliary_model: None or the lower model.
            auxiliary_opt: Not used: the steps follow ``lower_level_opt``.
            current_iter: The outer iteration, from 0.
            next_operation: The name of the next operation, or None for the last.
            **kwargs: What the operation before returned.

        Returns:
            The keywords for the next operation. The last returns -1, for the last step.
        """
        by_hand.require_own_model(self, auxiliary_model)
        chain = (*kwargs.get("chain", ()), self)
        if next_operation is None:
            self._by_hand.advance(chain, ll_feed_dict, ul_feed_dict, current_iter)
            return -1
        return kwargs | {
            "ll_feed_dict": ll_feed_dict,
            "ul_feed_dict": ul_feed_dict,
            "auxiliary_model": auxiliary_model,
            "auxiliary_opt": auxiliary_opt,
            "current_iter": current_iter,
            "chain": chain,
        }
