"""Hypergradient methods, and what it takes to write one."""

from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import xp
from boat_ms.methods._alto import ALTO
from boat_ms.methods._amigo import AmIGO
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._boat_gaffo import BoatGAFFO
from boat_ms.methods._cg import CG
from boat_ms.methods._di import DI
from boat_ms.methods._dm import DM
from boat_ms.methods._f2sa import F2SA
from boat_ms.methods._fd import FD
from boat_ms.methods._first_order import FirstOrder
from boat_ms.methods._forward import Forward
from boat_ms.methods._gaffo import GAFFO
from boat_ms.methods._gda import GDA
from boat_ms.methods._iad import IAD
from boat_ms.methods._iga import IGA
from boat_ms.methods._imaml import IMAML
from boat_ms.methods._implicit import Implicit
from boat_ms.methods._iterates import Iterate, Sensitivity
from boat_ms.methods._meso import MESO
from boat_ms.methods._minres import MINRES
from boat_ms.methods._neumann import Neumann
from boat_ms.methods._nystrom import Nystrom
from boat_ms.methods._objective import Objective
from boat_ms.methods._pgdo import PGDO
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._ptt import PTT
from boat_ms.methods._registry import lookup, names, register
from boat_ms.methods._reptile import Reptile
from boat_ms.methods._soba import SOBA
from boat_ms.methods._terms import Linear, Quadratic
from boat_ms.methods._unroll import Unroll
from boat_ms.methods._vfo import VFO
from boat_ms.methods._vso import VSO

__all__ = [
    "ALTO",
    "CG",
    "DI",
    "DM",
    "F2SA",
    "FD",
    "GAFFO",
    "GDA",
    "IAD",
    "IGA",
    "IMAML",
    "MESO",
    "MINRES",
    "PGDO",
    "PTT",
    "SOBA",
    "VFO",
    "VSO",
    "AmIGO",
    "Array",
    "Bilevel",
    "BoatGAFFO",
    "Estimate",
    "FirstOrder",
    "Forward",
    "Implicit",
    "Iterate",
    "Linear",
    "Method",
    "Neumann",
    "Nystrom",
    "Objective",
    "Quadratic",
    "Reptile",
    "Sensitivity",
    "Setup",
    "State",
    "Unroll",
    "lookup",
    "names",
    "register",
    "xp",
]

#: Each method, and what BOAT or its paper calls it.
_BUILT_IN: dict[type[Method], tuple[str, ...]] = {
    ALTO: (),
    AmIGO: (),
    BoatGAFFO: (),
    CG: (),
    DI: (),
    DM: ("sl-BAMM",),
    F2SA: (),
    FD: (),
    FirstOrder: ("FOA",),
    Forward: (),
    GAFFO: ("BiC-GAFFA",),
    GDA: ("BDA",),
    IAD: (),
    IGA: (),
    IMAML: (),
    MESO: ("MEHA",),
    MINRES: (),
    Neumann: ("NS",),
    Nystrom: (),
    PGDO: ("PBGD",),
    PTT: (),
    Reptile: (),
    SOBA: (),
    Unroll: ("RAD",),
    VFO: ("BOME",),
    VSO: ("BVFIM",),
}
for _cls, _aliases in _BUILT_IN.items():
    for _name in _cls.__name__, *_aliases:
        register(_cls, name=_name)
