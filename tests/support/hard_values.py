"""Traces many expressions into one program, so that trying them on other values is cheap."""

import functools

from mindspore import Tensor
from references import mint_cases
from support.layers import KEY
from support.operations import SCOPE

from boat_ms._engine import backends
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._support import tree

BACKENDS = {
    "interpreter": backends.Interpreter,
    "native": lambda: backends.Native(compiled=False),
    "c": backends.default,
}


def evaluated(expression, given):
    return tree.leaves(eval(expression, SCOPE | given), Tensor)


def traced(expressions, arrays):
    """The trace, whose result has each expression's nodes, and the operations that it ran."""
    given = {name: Tensor(array) for name, array in arrays.items()}
    function = UserFunction(lambda _: {e: evaluated(e, given) for e in expressions}, (), "all")
    trace = function.trace(None, list(given.values()), KEY, history := [])[0]
    return trace, {step.name for step in history}


@functools.cache
def traced_mint():
    return traced(mint_cases.CASES, mint_cases.arrays("ordinary"))
