"""Internal: MindSpore's optimizers as differentiable rules (inner) and as they are (outer)."""

from boat_ms._rules.base import Rule
from boat_ms._rules.differentiable import DifferentiableOptimizer
from boat_ms._rules.native import NativeOptimizer
from boat_ms._rules.pure import PureUpdate

__all__ = ["DifferentiableOptimizer", "NativeOptimizer", "PureUpdate", "Rule"]
