"""Gradient-based bilevel optimization on MindSpore."""

from boat_ms import (
    callbacks,
    datasets,
    diagnostics,
    distributed,
    func,
    linalg,
    methods,
    plots,
    recipes,
)
from boat_ms._engine.frontend.sandbox import register_replacement
from boat_ms._engine.transforms.emulation import supply_kernels
from boat_ms._rules.proximal import L1, GroupLasso
from boat_ms.boat_opt import Problem
from boat_ms.callbacks import Callback
from boat_ms.constraints import Box, Positive, Simplex
from boat_ms.diagnostics import GradientFlowAnalyzer
from boat_ms.errors import (
    BoatError,
    BoatWarning,
    CheckpointError,
    ConvergenceWarning,
    NonFiniteError,
    PerformanceWarning,
    SelfCheckError,
    UnsupportedOperationError,
)
from boat_ms.methods import (
    CG,
    F2SA,
    IMAML,
    MINRES,
    SOBA,
    AmIGO,
    FirstOrder,
    Forward,
    Method,
    Neumann,
    Nystrom,
    Reptile,
    Unroll,
)
from boat_ms.operation_registry import Operation_REGISTRY, get_registered_operation, register_class
from boat_ms.optimizers._check import HypergradientCheck, check_hypergradient
from boat_ms.optimizers._results import History, StepResult
from boat_ms.optimizers._solvers import LBFGS, Solver
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.optimizers.outer import OuterOptimizer
from boat_ms.tasks import Tasks
from boat_ms.utils import op_utils

__all__ = [
    "CG",
    "F2SA",
    "IMAML",
    "L1",
    "LBFGS",
    "MINRES",
    "SOBA",
    "AmIGO",
    "BoatError",
    "BoatWarning",
    "Box",
    "Callback",
    "CheckpointError",
    "ConvergenceWarning",
    "FirstOrder",
    "Forward",
    "GradientFlowAnalyzer",
    "GroupLasso",
    "History",
    "HypergradientCheck",
    "InnerOptimizer",
    "Method",
    "Neumann",
    "NonFiniteError",
    "Nystrom",
    "Operation_REGISTRY",
    "OuterOptimizer",
    "PerformanceWarning",
    "Positive",
    "Problem",
    "Reptile",
    "SelfCheckError",
    "Simplex",
    "Solver",
    "StepResult",
    "Tasks",
    "Unroll",
    "UnsupportedOperationError",
    "callbacks",
    "check_hypergradient",
    "datasets",
    "diagnostics",
    "distributed",
    "func",
    "get_registered_operation",
    "linalg",
    "methods",
    "op_utils",
    "plots",
    "recipes",
    "register_class",
    "register_replacement",
    "supply_kernels",
]
