"""Function transforms that are right to any order, for ordinary Cells and Parameters.

They nest in any order, also inside a loss. The outermost one compiles once for each set of shapes,
with the guards, the self-check and the errors of a loss.
"""

from boat_ms.func._functions import functional_call, implicit, vmap
from boat_ms.func._gradients import grad, hvp, jacrev, jvp, value_and_grad, vjp

__all__ = [
    "functional_call",
    "grad",
    "hvp",
    "implicit",
    "jacrev",
    "jvp",
    "value_and_grad",
    "vjp",
    "vmap",
]
