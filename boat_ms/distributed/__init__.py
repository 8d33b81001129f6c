"""Data-parallel training under MindSpore's launcher, ``msrun``. The same script runs alone."""

from __future__ import annotations

import os
from dataclasses import dataclass

from mindspore import communication

from boat_ms._support import checks

__all__ = ["DataParallel", "init", "rank", "size"]


def init() -> None:
    """Join the other workers, if ``msrun`` started this process. A second call does nothing.

    ``msrun``'s scheduler runs the script too, and ends inside this call. So call it before
    anything costly, and after ``mindspore.set_device``.
    """
    if os.environ.get("MS_ROLE") and not communication.GlobalComm.INITED:
        communication.init()


def rank() -> int:
    """This worker's number, from 0."""
    init()
    return int(communication.get_rank()) if communication.GlobalComm.INITED else 0


def size() -> int:
    """The number of workers: 1 without ``msrun``."""
    init()
    return int(communication.get_group_size()) if communication.GlobalComm.INITED else 1


@dataclass(frozen=True, kw_only=True)
class DataParallel:
    """Shares out each step's tasks, or else its samples. Give it to the :class:`InnerOptimizer`.

    All workers start from the first one's parameters, and get the result of one process on all
    the data. Only the first logs and saves. An error, a NaN or a stop on one ends the step on all.

    Args:
        sharded: False: all workers pass the same whole batch, and each takes its part. True: each
            passes a part of its own, of any size.
        check: Now and then, make sure that the workers agree, and that a loss over shared-out
            samples is a mean of terms that each depend on one sample.

    Example:
        >>> from boat_ms.distributed import DataParallel
        >>> parallel = DataParallel(sharded=True)
    """

    sharded: bool = False
    check: bool = True

    def __post_init__(self) -> None:
        checks.choice("sharded", self.sharded, True, False)
        checks.choice("check", self.check, True, False)
