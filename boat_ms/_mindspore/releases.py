"""What differs among the MindSpore releases that the package supports."""

from typing import Any

import mindspore as ms
from mindspore import _c_expression

RELEASE = tuple(int(part) for part in ms.__version__.split(".")[:3] if part.isdigit())

if RELEASE >= (2, 9):
    from mindspore.graph import api
    from mindspore.graph import jit_context as contexts
else:
    from mindspore.common import api
    from mindspore.common import jit_context as contexts

_JitExecutor, _pynative_executor = api._JitExecutor, api._pynative_executor
JitContext = contexts.JitContext
jit_context, set_jit_context = contexts.jit_context, contexts.set_jit_context

#: What the trace recorder's ``end_graph`` takes between the source lines and the results.
END_GRAPH_OPTIONS = (ms.JitConfig().jit_config_dict,) if RELEASE >= (2, 7, 1) else ()

#: Whether the eager tape can be driven outside ``ms.grad``.
HAS_OPEN_TAPE = RELEASE >= (2, 7, 1)
run_backward: Any = _c_expression.run_backward if HAS_OPEN_TAPE else None
#: Whether a Tensor that is not a Parameter has ``data``.
HAS_TENSOR_DATA = RELEASE >= (2, 7, 1)
#: Whether every Tensor is in a device's memory. If not, it gets there when a kernel first reads it.
ALWAYS_ON_DEVICE = RELEASE >= (2, 7, 1)
#: Whether ``_data_ptr`` points at a view's first entry, rather than at that of its base.
POINTER_HAS_OFFSET = RELEASE >= (2, 7, 1)
#: Whether ``mint``'s views have CPU kernels. If not, `views` makes up for it.
HAS_CPU_VIEWS = RELEASE >= (2, 7, 1)
#: Whether ``nn.InstanceNorm2d`` and its like can be built.
HAS_INSTANCE_NORM = RELEASE >= (2, 7, 1)
#: Whether the CPU's bicubic kernel, on a shape that it has met before, uses the sizes of another.
BICUBIC_IS_STALE = RELEASE < (2, 7, 1)
#: Whether the tape can be told to copy what it saves. If not, `saved_values` makes up for it.
HAS_SAVED_TENSOR_HOOKS = RELEASE >= (2, 8)
#: Whether a draw moves ``mint``'s generator on, on the CPU.
GENERATOR_ADVANCES = RELEASE >= (2, 8)
#: Whether ``<`` wraps a Python integer around to the Tensor's type, as other comparisons do.
LESS_WRAPS = RELEASE < (2, 9)
#: Operations whose CPU kernel only a later release has.
KERNELS_TO_COME = {name for name, first in [("Muls", (2, 8)), ("Divs", (2, 9))] if first > RELEASE}
