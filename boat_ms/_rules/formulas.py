"""The update formulas of MindSpore's optimizers.

Each operator in an ``update`` runs on every inner step. So a term exists only behind its
switch, and whatever is the same for a whole group is worked out on the host in ``factors``.
"""

from dataclasses import dataclass
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._rules.base import Array, Factors, Options, Rule, Steps, Vectors

__all__ = ["SGD", "Adagrad", "Adam", "RMSProp"]


def _plus(value: Array, term: Array | None) -> Array:
    return value if term is None else value + term


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent with a heavy ball, b ← momentum · b + (1 - dampening) · g.

    Attributes:
        momentum: The buffer b is on.
        nesterov: The direction is g + momentum · b rather than b.
        dampened: Dampening is on. It spares the first gradient, which ``fresh`` marks.
        mixed: The direction is any blend of g and b. This serves groups that disagree about
            Nesterov, and a momentum of zero, at which the stock kernel leaves b alone.
    """

    momentum: bool = False
    nesterov: bool = False
    dampened: bool = False
    mixed: bool = False

    def _slots(self) -> tuple[str, ...]:
        return ("buffer",) + ("fresh",) * self.dampened if self.momentum else ()

    def _factors(self, o: Options, step: Steps) -> dict[str, Any]:
        if not self.momentum:
            return {}
        momentum, dampening = o["momentum"], o.get("dampening", 0.0)
        if self.mixed and momentum == 0:
            h = {"momentum": 1.0, "gain": 0.0, "of_gradient": 1.0, "of_buffer": 0.0}
            return h | {"first_gain": 0.0, "stay_fresh": 1.0} if self.dampened else h
        h = {"momentum": momentum}
        if self.dampened or self.mixed:
            h["gain"] = 1 - dampening
        if self.dampened:
            h |= {"first_gain": dampening, "stay_fresh": 0.0}
        if self.mixed:
            ahead = bool(o.get("nesterov"))
            h |= {"of_gradient": float(ahead), "of_buffer": momentum if ahead else 1.0}
        return h

    def _change(self, g: Array, decay: Array | None, s: Vectors, h: Factors) -> Array:
        return h["lr"] * self._direction(_plus(g, decay), s, h)

    def _direction(self, g: Array, s: Vectors, h: Factors) -> Array:
        if not self.momentum:
            return g
        push = g
        if self.dampened:
            push = (h["gain"] + h["first_gain"] * s["fresh"]) * g
            s["fresh"] = h["stay_fresh"] * s["fresh"]
        elif self.mixed:
            push = h["gain"] * g
        b = s["buffer"] = h["momentum"] * s["buffer"] + push
        if self.mixed:
            return h["of_gradient"] * g + h["of_buffer"] * b
        return g + h["momentum"] * b if self.nesterov else b


@dataclass(frozen=True)
class RMSProp(SGD):
    """Gradient descent on g / √v, where v ← alpha · v + (1 - alpha) · g².

    Attributes:
        centered: The squared running mean of g is taken off v.
        classic: The form of ``nn.RMSProp``, with epsilon under the root and the rate inside
            the momentum buffer. Uncentered, its kernel adds epsilon after the root for some
            elements, so the two places of epsilon are state vectors that never change.
    """

    centered: bool = False
    classic: bool = False

    def _slots(self) -> tuple[str, ...]:
        extra = ("mean",) if self.centered else ("eps_under", "eps_after") * self.classic
        return ("square",) + extra + super()._slots()

    def _factors(self, o: Options, step: Steps) -> dict[str, Any]:
        h = {"alpha": o["alpha"], "square_gain": 1 - o["alpha"]}
        if self.centered or not self.classic:
            h["eps"] = o["eps"]
        if self.centered:
            h["mean_gain"] = h["square_gain"] if o["centered"] else 0.0
        return h | super()._factors(o, step)

    def _change(self, g: Array, decay: Array | None, s: Vectors, h: Factors) -> Array:
        g = _plus(g, decay)
        v = s["square"] = h["alpha"] * s["square"] + h["square_gain"] * (g * g)
        if self.centered:
            mean = s["mean"] = h["alpha"] * s["mean"] + h["mean_gain"] * g
            # Under a steady gradient, rounding takes this difference below zero.
            v = xp.maximum(v - mean * mean, 0.0)
        if not self.classic:
            return h["lr"] * self._direction(g / (xp.sqrt(v) + h["eps"]), s, h)
        if self.centered:
            root = xp.sqrt(v + h["eps"])
        else:
            root = xp.sqrt(v + s["eps_under"]) + s["eps_after"]
        return self._direction(h["lr"] * g / root, s, h)


@dataclass(frozen=True)
class Adam(Rule):
    """Steps along m / (√v + eps), with running means m of g and v of g².

    Attributes:
        nesterov: m looks one step ahead.
        amsgrad: The largest v so far stands for v.
        corrected: The means are corrected for having started at zero.
        corrected_eps: Epsilon is added to the corrected root rather than to the raw one.
        decoupled: Weight decay goes past the means, as in AdamW.
    """

    nesterov: bool = False
    amsgrad: bool = False
    corrected: bool = True
    corrected_eps: bool = False
    decoupled: bool = False

    @property
    def varying(self) -> frozenset[str]:
        return frozenset(("correction",) * self.corrected + ("eps",) * self.corrected_eps)

    def _slots(self) -> tuple[str, ...]:
        return ("mean", "square") + ("largest",) * self.amsgrad

    def _factors(self, o: Options, step: Steps) -> dict[str, Any]:
        beta1, beta2 = o["momentum"], o["beta2"]
        # `nn.Adam` keeps running products, which differ from the powers once a beta has changed.
        power1 = o.get("beta1_power", beta1 ** (step + 1))
        root = (1 - o.get("beta2_power", beta2 ** (step + 1))) ** 0.5
        h = {"beta1": beta1, "mean_gain": 1 - beta1, "beta2": beta2, "square_gain": 1 - beta2}
        h["eps"] = o["eps"] * root if self.corrected_eps else o["eps"]
        if self.corrected:
            h["correction"] = root / (1 - power1)
        return h

    def _change(self, g: Array, decay: Array | None, s: Vectors, h: Factors) -> Array:
        if not self.decoupled:
            g, decay = _plus(g, decay), None
        push = h["mean_gain"] * g
        m = s["mean"] = h["beta1"] * s["mean"] + push
        v = s["square"] = h["beta2"] * s["square"] + h["square_gain"] * (g * g)
        if self.nesterov:
            m = h["beta1"] * m + push
        if self.amsgrad:
            v = s["largest"] = xp.maximum(s["largest"], v)
        direction = m / (xp.sqrt(v) + h["eps"])
        if self.corrected:
            direction = h["correction"] * direction
        return h["lr"] * _plus(direction, decay)


@dataclass(frozen=True)
class Adagrad(Rule):
    """Steps along g / √v, where v sums g².

    Attributes:
        accumulate: v grows; otherwise it keeps its first value.
        annealed: The step shrinks as 1 / (1 + lr_decay · t).
        classic: The form of ``nn.Adagrad``, with epsilon under the root.
    """

    accumulate: bool = True
    annealed: bool = False
    classic: bool = False

    @property
    def varying(self) -> frozenset[str]:
        return frozenset(("annealing",) * self.annealed)

    def _slots(self) -> tuple[str, ...]:
        return ("square",)

    def _factors(self, o: Options, step: Steps) -> dict[str, Any]:
        h = {"eps": o["eps"]}
        if self.annealed:
            h["annealing"] = 1 / (1 + step * o["lr_decay"])
        return h

    def _change(self, g: Array, decay: Array | None, s: Vectors, h: Factors) -> Array:
        g = _plus(g, decay)
        if self.accumulate:
            s["square"] = s["square"] + g * g
        v = s["square"]
        direction = g / (xp.sqrt(v + h["eps"]) if self.classic else xp.sqrt(v) + h["eps"])
        return h["lr"] * (h["annealing"] * direction if self.annealed else direction)
