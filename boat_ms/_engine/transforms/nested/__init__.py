"""Transforms that run inside a trace, on its real Tensors. That is why they nest in any order.

Each runs its function on new variables, transforms that part of the graph, and has the interpreter
give the results real values, so that the code around it goes on as eager code does.
"""

from boat_ms._engine.transforms.nested import stock  # noqa: F401  (registers MindSpore's own)
