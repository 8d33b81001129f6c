"""One update of a level's flat parameters: transform, rule, proximal map and projection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Shape
from boat_ms._engine.transforms import jit
from boat_ms._engine.transforms.space import cut, join
from boat_ms._support import tree
from boat_ms.errors import BoatValueError


def group_numbers(groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """For each parameter, the group that lists it."""
    numbers = {i: number for number, group in enumerate(groups) for i in group}
    return tuple(numbers[i] for i in range(len(numbers)))


@dataclass(frozen=True)
class Form:
    """Everything that fixes the formula of an update."""

    #: A rule from ``formulas``.
    rule: Any
    shapes: tuple[Shape, ...]
    #: For each parameter: its group, whether it is frozen, and its projection or None.
    groups: tuple[int, ...]
    frozen: tuple[bool, ...]
    projections: tuple[Callable[[Node], Node] | None, ...]
    #: Whether the rate is one number or a flat vector, rather than a number for each group.
    learned_rate: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        names: tuple[str, ...] = self.rule.slots
        return names

    @property
    def constrained(self) -> bool:
        return any(self.projections)

    def each(self, by_group: Node) -> list[Node]:
        """A setting's number for each parameter."""
        return [p.reshape(p.narrow(by_group, 0, g, g + 1), ()) for g in self.groups]

    def spread(self, values: Sequence[Node]) -> Node:
        """A number for each parameter as one number, or else as a flat vector."""
        same = all(value is values[0] for value in values)
        return values[0] if same else join(*map(p.broadcast, values, self.shapes))

    def trainable(self, new: Node, old: Node) -> Node:
        """``new``, with ``old`` for the frozen parameters."""
        if not any(self.frozen):
            return new
        pairs = zip(cut(new, shapes=self.shapes), cut(old, shapes=self.shapes), strict=True)
        return join(*(pair[frozen] for pair, frozen in zip(pairs, self.frozen, strict=True)))

    def project(self, y: Node) -> Node:
        if not self.constrained:
            return y
        pairs = zip(cut(y, shapes=self.shapes), self.projections, strict=True)
        return join(*(part if project is None else project(part) for part, project in pairs))


@tree.container
@dataclass(frozen=True)
class Update:
    """A `Form` with its numbers. The staged methods take lazy arrays too; the others, nodes."""

    form: Form
    #: The rule's factors, each with a number for each group.
    settings: dict[str, Any]
    #: ``transform(x, grads, step)`` and ``prox(x, parameters, rate)`` give a node for each one.
    transform: Any = None
    prox: Any = None
    #: The step's number within its solve, if there is a transform.
    step: Any = None
    #: Where this is false, the update changes nothing.
    active: Any = None

    @property
    def reads_x(self) -> bool:
        return self.transform is not None or self.prox is not None

    @property
    def coupled(self) -> bool:
        """Whether weight decay is part of the gradient, unlike AdamW's."""
        return not getattr(self.form.rule, "decoupled", False)

    def _setting(self, name: str) -> Node:
        value: Node = self.settings[name]
        if name == "lr" and self.form.learned_rate:
            return value
        return self.form.spread(self.form.each(value))

    @jit.staged
    def rate(self) -> Node:
        """The learning rate: a number, or one for each entry."""
        return self._setting("lr")

    @jit.staged
    def plain_rate(self) -> Node:
        """The rate on the loss's own gradient, which a loss scale changes."""
        rate = self._setting("lr")
        return rate * self._setting("scale") if "scale" in self.settings else rate

    @jit.staged
    def penalty(self, mask: Node | None) -> Node:
        """The weight of the L2 penalty that the weight decay amounts to."""
        weight = self._setting("weight_decay")
        weight = weight if mask is None else weight * mask
        if any(self.form.frozen):
            weight = weight * self.form.spread([p.full((), not f) for f in self.form.frozen])
        return weight / self._setting("scale") if "scale" in self.settings else weight

    @jit.staged
    def decoupled_penalty(self, y: Node, square: Node, mask: Node | None) -> tuple[Node, Node]:
        """The weight and the centre of the quadratic that AdamW's decay amounts to near its rest.

        There ``g + decay * (sqrt(v) + eps) * y = 0``. Of the second moment ``v``, the part ``g²``
        is differentiated, and the rest, which is noise or history, is held fixed.
        """
        root, scale = p.sqrt(square), self._setting("scale") if "scale" in self.settings else 1
        gain = self._setting("correction") if "correction" in self.settings else 1
        weight = self.penalty(mask) * (root + self._setting("eps")) / gain
        share = p.minimum(p.absolute(weight * scale * y) * gain / (root + 1e-30), 1)
        stiffness = p.maximum(1 - self.penalty(mask) * scale * p.absolute(y) * share, 0.01)
        return weight / stiffness, y * (1 - stiffness)

    @jit.staged
    def settle(self, x: Node, y: Node) -> Node:
        """The proximal map, and then the projection."""
        if self.prox is not None:
            form, rate = self.form, self.settings["lr"]
            if form.learned_rate and rate.size > 1:
                raise BoatValueError("With `prox`, a learned inner rate must be one number.")
            rates = (
                [p.reshape(rate, ())] * len(form.shapes) if form.learned_rate else form.each(rate)
            )
            results = {each: self.prox(x, cut(y, shapes=form.shapes), each) for each in {*rates}}
            y = join(*(results[each][i] for i, each in enumerate(rates)))
        return self.form.project(y)

    @jit.staged
    def settle_vjp(self, x: Node, y: Node, v: Node) -> Sequence[Node]:
        return autodiff.vjp(lambda *args: [self.settle(*args)], [x, y], [v])

    @jit.staged
    def apply(self, x: Node, y: Node, g: Node, *slots: Node) -> list[Node]:
        """The next parameters and state vectors."""
        form = self.form
        if self.transform is not None:
            g = form.trainable(g, p.zeros_like(g))
            g = join(*self.transform(x, cut(g, shapes=form.shapes), self.step))
        new, state = form.rule.update(y, g, slots, {k: self._setting(k) for k in self.settings})
        new = form.trainable(self.settle(x, new), y)
        results = [new, *(p.broadcast(slot, y.shape) for slot in state)]
        if self.active is None:
            return results
        return [p.where(self.active, *pair) for pair in zip(results, (y, *slots), strict=True)]

    def _with_rate(self, rate: Node, *args: Node) -> Any:
        return replace(self, settings=self.settings | {"lr": rate}).apply(*args)

    @jit.staged
    def vjp(self, args: Sequence[Node], cotangents: Sequence[Node]) -> Sequence[Node]:
        """The cotangents of the rate and of the arguments of `apply`."""
        return autodiff.vjp(self._with_rate, [self.settings["lr"], *args], cotangents)

    @jit.staged
    def jvp(self, args: Sequence[Node], tangents: Sequence[Node]) -> Sequence[Node]:
        """The tangents of the results of `apply`, from those of the rate and the arguments."""
        return autodiff.jvp(self._with_rate, [self.settings["lr"], *args], tangents)


@tree.container
@dataclass(frozen=True)
class Proposal:
    """An update of parameters that are kept apart, as the outer ones are with their state."""

    form: Form
    settings: dict[str, Any]
    #: For each of the rule's state vectors, an array for each parameter.
    slots: Sequence[Sequence[Any]]

    @jit.staged
    def apply(self, parameters: Sequence[Node], grads: Sequence[Node]) -> list[Node]:
        """The next parameters, and then each state vector's next arrays."""
        form, rows = self.form, []
        settings = {name: form.each(value) for name, value in self.settings.items()}
        for i, (old, grad) in enumerate(zip(parameters, grads, strict=True)):
            slots, h = [slot[i] for slot in self.slots], {k: v[i] for k, v in settings.items()}
            new, state = form.rule.update(old, grad, tuple(slots), h)
            new = new if (project := form.projections[i]) is None else project(new)
            rows.append(
                [old if form.frozen[i] else new, *(p.broadcast(s, old.shape) for s in state)]
            )
        return [node for column in zip(*rows, strict=True) for node in column]
