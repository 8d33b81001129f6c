"""Builds the graph of a loss by watching it run on real values."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor

from boat_ms._engine.frontend.activity import Activity
from boat_ms._engine.frontend.fallback import fallback
from boat_ms._engine.frontend.lowering import Call, lower
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.variables import Variables
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, INPUT, Node, Program, ordered, placeholder, rewrite
from boat_ms._mindspore import capture, compiler, dtypes, storage
from boat_ms._mindspore.releases import HAS_TENSOR_DATA
from boat_ms._support import tree
from boat_ms.errors import BoatValueError, UnsupportedOperationError

_LIBRARIES = (str(Path(ms.__file__).parent), str(Path(np.__file__).parent))
_OURS = (str(Path(__file__).parents[1]), str(Path(capture.__file__).parent))
_CURRENT = capture.Current()


class Step(NamedTuple):
    """One result of an operation that ran, to locate a disagreement."""

    name: str
    op: Any
    args: tuple[Any, ...]
    #: Which of its results this is, the result, and the value that this had at first.
    index: int  # type: ignore[assignment]
    result: Tensor
    value: np.ndarray
    node: Node
    label: str


@dataclass
class Site:
    """A function that was transformed inside a trace, for the self-check."""

    #: Its results as a program, the values of that program's inputs, and its variables.
    program: Program
    args: list[Tensor]
    variables: list[Node]
    #: If it holds no transform itself: the function, its arguments and the Tensors that vary.
    call: tuple[Callable[..., Any], Sequence[Any], dict[str, Any], list[Tensor]] | None
    #: Whether its second derivatives may be used.
    twice: bool
    #: Under vmap, a program and its arguments, which must give the same results.
    rows: tuple[Program, list[Tensor]] | None = None


def current() -> Tracer | None:
    """The tracer that watches the calling code."""
    found: Tracer | None = _CURRENT.get()
    return found


class Tracer:
    """Maps each Tensor that a loss touches to the node that computes it."""

    def __init__(self, box: Sandbox, history: list[Step] | None = None) -> None:
        self.box, self.activity = box, Activity()
        #: Tensors that the loss found by itself, such as frozen layers. They stay inputs.
        self.captured: dict[Node, Tensor] = {}
        #: The inputs whose values reached the host, and where that first happened.
        self.reads: dict[Node, str] = {}
        #: The values of the inputs that were declared.
        self.given: dict[Node, Tensor] = {}
        self.variables = Variables()
        #: How many transforms have run and, if the self-check asks for them, their sites.
        self.transforms = 0
        self.sites: list[Site] | None = None
        #: Whether the values of a loop came from its graph, so that they cannot vouch for it.
        self.interpreted = False
        self._history = history
        # Weak, so that intermediate results are freed as they are in eager code.
        self._nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._fresh: dict[int, Tensor] = {}
        #: The ids of the Tensors that it made over NumPy arrays.
        self.wrapped: set[int] = set()
        self.read_count = 0
        self._busy = False
        box.paused, box.report = self.paused, self._observe

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = (weakref.ref(tensor), node)

    def node(self, tensor: Tensor) -> Node:
        if (known := self._nodes.get(id(tensor))) is None or known[0]() is not tensor:
            with self.paused():
                self.bind(tensor, self._discover(tensor))
        return self._nodes[id(tensor)][1]

    def values(self, inputs: Iterable[Node]) -> list[Tensor]:
        """What these inputs are in this run."""
        draws = enumerate(self.box.noise.draws)
        known = {node: tensor for tensor, node in self._bound()}
        known |= {placeholder(("noise", i), shape): drawn for i, ((_, shape), drawn) in draws}
        known |= self.given | self.captured | self.variables.values
        return [known[node] for node in inputs]

    def closed(self, nodes: Sequence[Node]) -> tuple[Program, list[Tensor]]:
        """The nodes as a program of the nearest values that this run still has, and those."""
        known = {node: tensor for tensor, node in self._bound()}
        order = ordered(nodes, known.__contains__)
        rest = [node for node in order if node.op is INPUT and node not in known]
        known |= zip(rest, self.values(rest), strict=True)
        inputs = {x: placeholder(("known", i), *x.kind) for i, x in enumerate(order) if x in known}
        return Program(tuple(inputs.values()), rewrite(nodes, inputs)), [known[x] for x in inputs]

    def _bound(self) -> list[tuple[Tensor, Node]]:
        return [(x, node) for ref, node in self._nodes.values() if (x := ref()) is not None]

    def _discover(self, tensor: Tensor) -> Node:
        if id(tensor) in self._fresh:
            return p.constant(dtypes.array(tensor))
        kind = tensor.shape, dtypes.to_numpy(tensor.dtype)
        for i, (_, drawn) in enumerate(self.box.noise.draws):
            if drawn is tensor:
                return placeholder(("noise", i), *kind)
        if (alias := self._alias(tensor)) is not None:
            return alias
        node = placeholder(("captured", len(self.captured)), *kind)
        self.captured[node] = tensor
        return node

    def _alias(self, tensor: Tensor) -> Node | None:
        """A detached view of a Parameter, such as ``w.data``, moves with it."""
        if isinstance(tensor, Parameter) or not (address := storage.address(tensor)):
            return None
        for other, node in self._bound():
            alike = isinstance(other, Parameter) and other.dtype == tensor.dtype
            if alike and storage.address(other) == address:
                index = p.constant(storage.positions(tensor) - other.storage_offset(), INDEX)
                entries = p.take(p.reshape(node, (-1,)), index, 0)
                return p.stop_gradient(p.reshape(entries, tensor.shape))
        return None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing, so that the tracer can use MindSpore itself."""
        before, self._busy, profile = self._busy, True, sys.getprofile()
        if recording := profile == self.activity.event:
            sys.setprofile(None)
        try:
            yield
        finally:
            self._busy = before
            if recording:
                sys.setprofile(profile)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        patches: dict[tuple[type, str], Callable[..., Any]] = {
            (Tensor, name): self._host_read for name in capture.HOST_READS
        }
        if HAS_TENSOR_DATA:
            patches[Tensor, "data"] = self._detach
        patches[Tensor, "from_numpy"] = self._wrap
        patches[Tensor, "__init__"] = self._construct
        patches[Tensor, "__setitem__"] = patches[Tensor, "copy_"] = self._write
        try:
            with self.box.active(), capture.observing(self._observe), capture.patched(patches):
                with _CURRENT.set(self), self.activity.recording():
                    yield
                compiler.synchronize()  # kernels report their errors late
        except (RuntimeError, ValueError, IndexError) as error:
            if "'Gather'" not in str(error) or isinstance(error, BoatValueError):
                raise
            raise BoatValueError(
                f"An index or a class label is out of range: {compiler.summary(error)} "
                "Check the batch's labels against the size of the model's output."
            ) from None

    def where(self) -> str:
        """The running Cell and the user's line."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES + _OURS):
            frame = frame.f_back
        line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        running = self.box.running
        return f"in Cell {type(running[-1]).__name__} at {line}" if running else f"at {line}"

    def note_read(self, node: Node) -> None:
        for source in self.variables.sources([node]):
            if source in self.variables.mapped:
                raise UnsupportedOperationError(
                    f"A function under vmap reads a value on the host {self.where()} (`if`, "
                    "`float`, `.asnumpy()` or a boolean mask), and that differs among the rows. "
                    "Use `ops.where`, multiply by the mask, or loop over the rows."
                )
            self.read_count += 1
            if source not in self.reads:
                self.reads[source] = self.where()

    def _host_read(self, original: Callable[..., Any], tensor: Tensor, *args: Any) -> Any:
        if not self._busy:
            self.note_read(self.node(tensor))
        with self.paused():
            return original(tensor, *args)

    def _detach(self, original: Callable[..., Any], tensor: Tensor) -> Tensor:
        view = original(tensor)
        if not self._busy and view is not tensor:
            if isinstance(tensor, Parameter):
                self.box.viewed[id(tensor)] = tensor
            self.bind(view, p.stop_gradient(self.node(tensor)))
        return view

    def _wrap(self, original: Callable[..., Any], array: np.ndarray) -> Tensor:
        self.wrapped.add(id(tensor := original(array)))
        return tensor

    def _write(self, original: Callable[..., Any], target: Tensor, *args: Any, **kw: Any) -> Any:
        self.node(target)  # a constant must be recorded as it was before the write
        return original(target, *args, **kw)

    def _construct(self, original: Callable[..., Any], new: Tensor, *args: Any, **kw: Any) -> None:
        busy, source = self._busy, args[0] if args else kw.get("input_data")
        with self.paused():
            original(new, *args, **kw)
        if busy:
            return
        if isinstance(source, Tensor):
            node = p.cast(self.node(source), dtypes.to_numpy(new.dtype))
            self.bind(new, p.stop_gradient(node) if isinstance(new, Parameter) else node)
            return
        for tensor in tree.leaves(source, Tensor):
            self.note_read(self.node(tensor))
        if not isinstance(new, Parameter):
            self._fresh[id(new)] = new

    def _observe(self, name: str, op: Any, args: tuple[Any, ...], result: Any) -> None:
        outputs = tree.leaves(result, Tensor)
        if self._busy or not outputs:
            return
        with self.paused():
            tensors: dict[Node, Tensor] = {}
            copies: dict[Node, np.ndarray] = {}

            def convert(tensor: Tensor) -> Node:
                if isinstance(tensor, Parameter):
                    self.box.viewed[id(tensor)] = tensor
                tensors[self.node(tensor)] = tensor
                return self.node(tensor)

            def value(node: Node) -> np.ndarray:
                self.note_read(node)
                return np.array(dtypes.array(tensors[node]))

            def copy(node: Node) -> np.ndarray:
                if node not in copies:
                    copies[node] = np.array(tensors[node].asnumpy())
                return copies[node]

            def rerun(first: np.ndarray) -> np.ndarray:
                tree.map(value, symbolic[1:], Node)
                kernel = op or compiler.primitive_for(name, args)
                given = compiler.own_arguments(kernel, (Tensor(first.copy()), *args[1:]))
                return np.array(kernel(*given).asnumpy())

            symbolic = tree.map(convert, args, Tensor)
            kinds = [(tuple(out.shape), dtypes.to_numpy(out.dtype)) for out in outputs]
            cell = self.box.running[-1] if self.box.running else None
            call = Call(name, op, kinds, value, lambda t: value(convert(t)), rerun, cell)
            label = f"{name} {self.where()}"
            lowered = zip(outputs, kinds, lower(call, symbolic), strict=True)
            for i, (out, kind, node) in enumerate(lowered):
                if node is None:
                    node = fallback(call, label, symbolic, copy, out, result)
                if self._history is not None:
                    now = np.array(dtypes.array(out))
                    self._history.append(Step(name, op, args, i, out, now, node, label))
                node = node if capture.gradients_on() else p.stop_gradient(node)
                self.bind(out, p.cast(node, kind[1]))
            if name == "setitem" or name.startswith("Inplace"):
                self._overwrite(args[0], self.node(outputs[0]))

    def _overwrite(self, target: Tensor, new: Node) -> None:
        """Give ``target`` a new value, and with it every view of the same memory."""
        self.bind(target, new)
        if not (address := storage.address(target)):
            return
        written = storage.positions(target)
        for tensor, old in self._bound():
            if tensor is target or storage.address(tensor) != address:
                continue
            own = storage.positions(tensor)
            source = np.full(max(own.max(), written.max()) + 1, -1)
            source[written] = old.size + np.arange(new.size)
            index = np.where(source[own] < 0, np.arange(old.size), source[own])
            both = p.concat([p.reshape(old, (-1,)), p.reshape(new, (-1,))])
            self.bind(tensor, p.reshape(p.take(both, p.constant(index, INDEX), 0), old.shape))
