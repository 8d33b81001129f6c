"""Traces many expressions into one program, so that trying them on other values is cheap."""

import functools
import re

from mindspore import Tensor
from references import mint_cases
from support.layers import KEY
from support.operations import SCOPE

from boat_ms._engine import backends
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._mindspore.releases import RELEASE
from boat_ms._support import tree

BACKENDS = {
    "interpreter": backends.Interpreter,
    "native": lambda: backends.Native(compiled=False),
    "c": backends.default,
}


#: Spellings that stock MindSpore has, or can run on the CPU, only from this release on.
SINCE = {
    (2, 7, 1): r"MaskedFillScalar|\.to\(u|\.(sigmoid|sign|masked_scatter|index_fill|index_copy)_\("
    r"|mint\.(t|narrow|split|unbind)\(|P\.(Split(Tensor|With)|Unstack)|meshgrid\(w, x\["
    r"|9\), mode=.bicubic",
    (2, 8): r"GatherNdExt|cosine_embedding|1\.5, mode=.bilinear|P\.View\(|empty",
    (2, 9): r"LessScalar|DiagonalView",
    (2, 10): r"Vdot",
}


def offered(expressions):
    later = [pattern for release, pattern in SINCE.items() if release > RELEASE]
    return [e for e in expressions if not any(re.search(pattern, e) for pattern in later)]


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
    return traced(offered(mint_cases.CASES), mint_cases.arrays("ordinary"))
