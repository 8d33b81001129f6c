"""The adapter for callbacks written for ``mindspore.train.Model``."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import mindspore as ms

from boat_ms.callbacks._base import TRAINING, Callback, handles
from boat_ms.callbacks._events import CancelFit, Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.errors import BoatTypeError

__all__ = ["MindSporeCallback"]


class _Arguments(dict[str, Any]):
    """MindSpore's callbacks read and write their arguments as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"A bilevel run has no {name!r}. It offers {sorted(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class _Dataset:
    """Data that is no ``mindspore.dataset`` pipeline, with what callbacks ask of one."""

    children = ()

    def __init__(self, data: Any, batches: int) -> None:
        self._data, self._batches = data, batches

    def __iter__(self) -> Iterator[Any]:
        return iter(() if self._data is None else self._data)

    def get_dataset_size(self) -> int:
        return self._batches

    def get_batch_size(self) -> int:
        return 1  # as a pipeline reports when its source gives whole batches

    def to_json(self, filename: str = "") -> dict[str, Any]:
        return {}


def _dataset(data: Any, batches: int) -> Any:
    return data if isinstance(data, ms.dataset.Dataset) else _Dataset(data, batches)


class MindSporeCallback(Callback):
    """Runs a ``mindspore.train.Callback``. One listed in ``callbacks`` is wrapped by itself.

    It gets every documented field of ``RunContext``: the level's loss as ``net_outputs``, its
    Cell as each network and, at the end of an epoch with validation, the means as ``metrics``
    and ``eval_results``. ``epoch_num`` is the fit's last epoch, or else the present one.
    Validation goes to the ``on_eval_*`` methods that its class defines. ``request_stop`` cancels
    the fit. MindSpore's callbacks offer no state, so what they count starts afresh after a resume.

    Args:
        callback: The MindSpore callback.
        tag: Its class name, by default.

    Example:
        >>> from mindspore.train import LossMonitor
        >>> from boat_ms.callbacks import MindSporeCallback
        >>> MindSporeCallback(LossMonitor(10)).tag
        'LossMonitor'
    """

    first_worker_only = True

    def __init__(self, callback: ms.train.Callback, *, tag: str | None = None) -> None:
        if not isinstance(callback, ms.train.Callback):
            raise BoatTypeError(
                f"MindSporeCallback wraps a mindspore.train.Callback, not {callback!r}."
            )
        super().__init__(type(callback).__name__ if tag is None else tag)
        self.callback = callback
        self._arguments = _Arguments(
            dict.fromkeys(("net_outputs", "metrics", "last_save_ckpt_step", "latest_ckpt_file")),
            dataset_sink_mode=False,
        )
        self._hosts: dict[str, Host] = {}
        self._context = ms.train.RunContext(self._arguments)
        self._entered: contextlib.ExitStack | None = None
        self._epoch_steps = 0
        self._epoch_length = 0
        self._validation_steps = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the epoch."""
        return {"epoch_steps": self._epoch_steps, "epoch_length": self._epoch_length}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the position in the epoch."""
        self._epoch_steps, self._epoch_length = state["epoch_steps"], state["epoch_length"]

    def _subscribe(self, host: Host) -> Subscription:
        self._hosts[host.level] = host
        return super()._subscribe(host)

    @handles(Event.FIT_BEGIN)
    def _begin(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if self._entered is None:
            self._context = ms.train.RunContext(self._arguments)
            self._entered = contextlib.ExitStack()
            self._entered.enter_context(self.callback)
            self._train("begin", optimizer)

    @handles(Event.FIT_END)
    def _end(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        entered, self._entered = self._entered, None
        if entered is not None:
            with entered:
                self._train("end", optimizer)

    @handles(Event.EPOCH_BEGIN, Event.STEP_BEGIN, Event.STEP_END, phase=TRAINING)
    def _training(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        self._begin(event, phase, optimizer)  # a loop of the user's own sends no FIT_BEGIN
        if event is Event.EPOCH_BEGIN:
            self._arguments.update(metrics=None, eval_results={})
        elif event is Event.STEP_BEGIN:
            self._epoch_steps += 1
        else:
            loss = optimizer.metrics.get(f"{phase.value}_loss", math.nan)
            self._arguments["net_outputs"] = ms.Tensor(loss)
        self._train(event.value, optimizer)

    @handles(Event.EPOCH_END, phase=TRAINING)
    def _epoch_end(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        self._epoch_length, self._epoch_steps = self._epoch_steps, 0
        self._describe(optimizer, "train", optimizer.step_count, self._epoch_length)
        self._run("on_train_epoch_end")

    @handles(
        Event.EPOCH_BEGIN, Event.STEP_BEGIN, Event.STEP_END, Event.EPOCH_END, phase=Phase.VALIDATION
    )
    def _validation(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        methods = [f"on_eval_{event.value}"]
        if event is Event.EPOCH_BEGIN:
            self._validation_steps = 0
            methods.insert(0, "on_eval_begin")
        elif event is Event.STEP_BEGIN:
            self._validation_steps += 1
        elif event is Event.STEP_END:
            self._arguments["net_outputs"] = ms.Tensor(optimizer.metrics["validation_loss"])
        else:
            means = dict(optimizer.metrics)
            self._arguments.update(metrics=means, eval_results=means)
            methods.append("on_eval_end")
        self._describe(optimizer, "eval", self._validation_steps, self._validation_steps)
        for method in methods:
            # The inherited ones lead to the training methods, which would count these steps.
            if getattr(type(self.callback), method) is not getattr(ms.train.Callback, method):
                self._run(method)

    def _train(self, moment: str, optimizer: OptimizerView) -> None:
        # Callbacks take (step - 1) % batch_num + 1 as the step within the epoch. Where epochs
        # have no common length, a batch_num of ``step`` gives them the step of the whole run.
        step = optimizer.step_count
        length = self._hosts[optimizer.level].plan.epoch_steps or self._epoch_length
        regular = 0 < length >= self._epoch_steps and (step - self._epoch_steps) % length == 0
        self._describe(optimizer, "train", step, length if regular else step)
        self._run(f"on_train_{moment}")

    def _describe(self, optimizer: OptimizerView, mode: str, step: int, batches: int) -> None:
        host, batch = self._hosts[optimizer.level], getattr(optimizer, "batch", None)
        listed = getattr(optimizer, "callbacks", ())
        self._arguments.update(
            mode=mode,
            cur_step_num=step,
            cur_epoch_num=optimizer.epoch,
            epoch_num=host.plan.last_epoch or optimizer.epoch,
            batch_num=max(batches, 1),
            network=optimizer.model,
            train_network=optimizer.model,
            optimizer=optimizer.optimizer,
            eval_network=optimizer.model,
            loss_fn=host.loss,
            train_dataset=_dataset(host.plan.train_data, max(batches, 1)),
            valid_dataset=_dataset(host.plan.validation, self._validation_steps),
            train_dataset_element=batch,
            eval_dataset_element=batch,
            list_callback=[each.callback for each in listed if isinstance(each, MindSporeCallback)],
            parallel_mode="data_parallel" if host.workers > 1 else "stand_alone",
            device_number=host.workers,
        )

    def _run(self, method: str) -> None:
        getattr(self.callback, method)(self._context)
        if self._context.get_stop_requested():
            self._context = ms.train.RunContext(self._arguments)
            raise CancelFit(f"{self.tag} asked to stop.")
