"""The checkpoint file.

A MindSpore checkpoint is a protobuf message whose field 1 repeats, once for each weight.
Protobuf readers skip fields that they do not know, so everything else goes in field 15, and
``mindspore.load_checkpoint`` sees the weights alone. Format version 1 has, in this order:

    field 15   the magic bytes and the version
    field 1    each weight
    field 15   the bytes of each other array
    field 15   the index: JSON that holds the state, and where each array's bytes are
    field 15   the offset and length of the index, and the SHA-256 of all bytes before it

MindSpore's own writer deletes the old file first, and its reader logs its failures. Hence
neither is used.
"""

import contextlib
import hashlib
import json
import math
import os
import struct
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import mindspore as ms
import ml_dtypes
import numpy as np

from boat_ms.errors import BoatFileNotFoundError, BoatTypeError, BoatValueError, CheckpointError

__all__ = ["VERSION", "as_path", "is_storable", "read", "replacing", "write"]

VERSION = 1

_OWN_FIELD = 15
_MAGIC = b"\x7a\x16boat_ms checkpoint"  # field 15, of 22 bytes with the version
_HEADER = struct.Struct(f"<{len(_MAGIC)}sI")
_END = b"\x7a\x30"  # field 15, of 48 bytes with the digest
_TRAILER = struct.Struct(f"<{len(_END)}sQQ")
_DIGEST_SIZE = 32
_ARRAY_KINDS = "biufcSUmM"
_WEIGHT_TYPES = {
    name.lower(): name
    for name in ["Bool", "Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64"]
    + ["BFloat16", "Float16", "Float32", "Float64"]
}


def write(path: str | os.PathLike[str], weights: Mapping[str, np.ndarray], state: Any) -> None:
    """Write a checkpoint atomically: whenever this stops, ``path`` is the old file or the new.

    Args:
        path: The file. ``mindspore.load_checkpoint`` wants a name that ends in ``.ckpt``.
        weights: The arrays that plain MindSpore will see, by name.
        state: Any nesting of dicts, lists and tuples of ``None``, bools, ints, floats,
            strings, bytes, NumPy arrays and scalars, and Tensors. Subclasses come back as
            their plain base.
    """
    arrays = {name: _checked_weight(name, value) for name, value in weights.items()}
    with replacing(as_path(path)) as file:
        out = _Output(file)
        out.put(_HEADER.pack(_MAGIC, VERSION))
        places = {name: out.put_weight(name, array) for name, array in arrays.items()}
        try:
            encoded = _encode(state, out.put_array)
        except RecursionError:
            raise BoatValueError("The state contains itself, so it cannot be saved.") from None
        index = json.dumps({"weights": places, "state": encoded}, separators=(",", ":")).encode()
        out.put(_field_start(_OWN_FIELD, len(index)))
        out.put(_TRAILER.pack(_END, out.put(index), len(index)))
        file.write(out.digest.digest())


def read(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], Any]:
    """Return the weights and the state that `write` stored.

    Raises:
        CheckpointError: The file is foreign, truncated, corrupted or of a newer format.
        BoatFileNotFoundError: There is no such file.
    """
    path = as_path(path)
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise BoatFileNotFoundError(f"{path} {found}. Give the path of a file that `save` wrote.")
    with path.open("rb") as file:
        _check_header(path, file.read(_HEADER.size))  # first, as a foreign file may be huge
        file.seek(0)
        data = file.read()
    offset, length = _verify(path, data)
    try:
        index = json.loads(data[offset : offset + length])
        weights = {name: _array_at(data, *place) for name, place in index["weights"].items()}
        return weights, _decode(index["state"], data)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise CheckpointError(
            f"{path} has a malformed index ({e!r}), so `save` did not write it. Load another file."
        ) from e


def is_storable(value: Any) -> bool:
    """Return whether ``value`` can be part of the state that `write` takes."""
    try:
        _encode(value, lambda array: [])
    except (BoatTypeError, RecursionError):
        return False
    return True


def as_path(path: Any) -> Path:
    """Return a path that the user gave as a ``Path``."""
    if not isinstance(path, str | os.PathLike):
        raise BoatTypeError(f"A path must be a string or a Path, not {path!r}.")
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, which takes the place of ``path`` once it is whole and on disk."""
    if path.exists() and not path.is_file():
        raise BoatValueError(f"{path} is not a regular file. Give the path of a file to write.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary.chmod(path.stat().st_mode & 0o777)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class _Output:
    """Appends to a file, keeping its checksum. Arrays give their place: dtype, shape, offset."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        self.digest = hashlib.sha256()

    def put(self, data: bytes) -> int:
        self._file.write(data)
        self.digest.update(data)
        self._size += len(data)
        return self._size - len(data)

    def put_array(self, array: np.ndarray) -> list[Any]:
        self.put(_field_start(_OWN_FIELD, array.nbytes))
        return self._put_entries(array)

    def put_weight(self, name: str, array: np.ndarray) -> list[Any]:
        if array.size == 0:  # MindSpore would read the shape (0,) as a scalar
            return self.put_array(array)
        kind, tag = _WEIGHT_TYPES[array.dtype.name].encode(), name.encode()
        # Checkpoint {1: Value {1: tag, 2: TensorProto {1: dims, 2: type, 3: content}}}
        tensor = b"".join(b"\x08" + _varint(size) for size in array.shape)
        tensor += _field_start(2, len(kind)) + kind + _field_start(3, array.nbytes)
        value = _field_start(1, len(tag)) + tag
        value += _field_start(2, len(tensor) + array.nbytes) + tensor
        self.put(_field_start(1, len(value) + array.nbytes) + value)
        return self._put_entries(array)

    def _put_entries(self, array: np.ndarray) -> list[Any]:
        # NumPy's code for bfloat16 would say only that it has two bytes.
        dtype = "bfloat16" if array.dtype.name == "bfloat16" else array.dtype.str
        return [dtype, array.shape, self.put(array.tobytes())]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field_start(number: int, length: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(length)


def _checked_weight(name: Any, value: Any) -> np.ndarray:
    if not isinstance(name, str) or not name:
        raise BoatTypeError(f"A weight's name must be a non-empty string, not {name!r}.")
    array = np.asarray(value.asnumpy() if isinstance(value, ms.Tensor) else value)
    if array.dtype.name not in _WEIGHT_TYPES:
        raise BoatTypeError(
            f"The weight {name!r} has dtype {array.dtype}, which a checkpoint cannot hold. "
            f"Cast it to one of {', '.join(_WEIGHT_TYPES)}."
        )
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _check_header(path: Path, data: bytes) -> None:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise CheckpointError(
            f"{path} is not a boat_ms checkpoint. Give a file that `save` wrote; for plain "
            "MindSpore weights, use mindspore.load_checkpoint."
        )
    if len(data) >= _HEADER.size and (version := _HEADER.unpack_from(data)[1]) > VERSION:
        raise CheckpointError(
            f"{path} has the newer format version {version}, and this boat_ms reads version "
            f"{VERSION}. Upgrade boat_ms."
        )


def _verify(path: Path, data: bytes) -> tuple[int, int]:
    """Return the offset and length of the index of a file that is whole."""
    start = len(data) - _DIGEST_SIZE - _TRAILER.size
    remedy = "Copy the file again, or load an earlier checkpoint."
    if start < _HEADER.size or not data.startswith(_END, start):
        raise CheckpointError(f"{path} is truncated: its end mark is missing. {remedy}")
    if hashlib.sha256(memoryview(data)[:-_DIGEST_SIZE]).digest() != data[-_DIGEST_SIZE:]:
        raise CheckpointError(f"{path} is corrupted: its checksum does not match. {remedy}")
    _, offset, length = _TRAILER.unpack_from(data, start)
    return offset, length


def _encode(value: Any, put: Callable[[np.ndarray], list[Any]]) -> Any:
    """Return ``value`` as JSON, where an object ``{kind: content}`` is what JSON lacks."""
    if isinstance(value, np.ndarray | np.generic):  # first, as np.float64 is also a float
        if value.dtype.kind not in _ARRAY_KINDS or isinstance(value, np.ma.MaskedArray):
            raise _unstorable(f"{type(value).__name__} of dtype {value.dtype}")
        return {"scalar" if isinstance(value, np.generic) else "array": put(np.asarray(value))}
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**53 else {"int": hex(value)}
    if isinstance(value, float):
        # Tiny values go by their bits: a thread that flushes subnormals would print them as zero.
        plain = 1e-300 < abs(value) < math.inf
        return value if plain else {"float": struct.pack("<d", value).hex()}
    if isinstance(value, list):
        return [_encode(item, put) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, put) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, put), _encode(item, put)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, ms.Tensor):
        if value.dtype == ms.bfloat16:  # NumPy has no such type, and float32 holds it exactly
            return {"bfloat16": put(value.astype(ms.float32).asnumpy())}
        return {"tensor": put(value.asnumpy())}
    raise _unstorable(type(value).__name__)


def _unstorable(what: str) -> BoatTypeError:
    return BoatTypeError(
        f"A checkpoint cannot hold a {what}, as it uses no pickle. Turn it into numbers, "
        "strings, arrays, lists and dicts."
    )


def _decode(value: Any, data: bytes) -> Any:
    if isinstance(value, list):
        return [_decode(item, data) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "dict":
            return {_decode(key, data): _decode(item, data) for key, item in content}
        case "tuple":
            return tuple(_decode(content, data))
        case "int":
            return int(content, 16)
        case "float":
            return np.frombuffer(bytes.fromhex(content), "<f8").item()
        case "bytes":
            return bytes.fromhex(content)
        case "array":
            return _array_at(data, *content)
        case "scalar":
            return _array_at(data, *content)[()]
        case "tensor":
            return ms.Tensor(_array_at(data, *content))
        case "bfloat16":
            return ms.Tensor(_array_at(data, *content), ms.bfloat16)
    raise ValueError(f"unknown kind of value {kind!r}")


def _array_at(data: bytes, dtype: str, shape: list[int], offset: int) -> np.ndarray:
    if dtype != "bfloat16" and np.dtype(dtype).kind not in _ARRAY_KINDS:
        raise ValueError(f"arrays of dtype {dtype!r} are never stored")
    known = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return np.frombuffer(data, known, math.prod(shape), offset).reshape(shape).copy()
