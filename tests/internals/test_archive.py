"""The checkpoint file."""

import hashlib
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from boat_ms._support import archive
from boat_ms.errors import BoatError, CheckpointError

WEIGHTS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}
LEAVES = [
    *[None, True, 0, -(2**53), 7**9000, 0.1, -0.0, 5e-324, float("nan"), -float("inf")],
    *["", "é\n\ud800", b"\x00\xff", np.float64(0.1), np.float16(3), np.bool_(True)],
    *[np.uint64(2**64 - 1), np.str_("a"), np.str_(""), np.array(2.5), np.zeros((0, 3))],
    *[np.array(["a", "bc"]), np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">i4")],
]


def fingerprint(value):
    """Something that is equal only for the same types and bits."""
    if isinstance(value, dict):
        return "dict", [(fingerprint(k), fingerprint(v)) for k, v in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [fingerprint(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def nesting(rng, depth):
    kind = rng.integers(4) if depth else 0
    if kind == 0:
        return LEAVES[rng.integers(len(LEAVES))]
    items = [nesting(rng, depth - 1) for _ in range(rng.integers(5))]
    return [items, tuple(items), dict(zip(["tuple", 1, (2, "a"), None], items, strict=False))][
        kind - 1
    ]


@pytest.fixture
def path(tmp_path):
    archive.write(tmp_path / "run.ckpt", WEIGHTS, {"step": 1})
    return tmp_path / "run.ckpt"


def test_any_state_comes_back_bit_for_bit(path):
    rng = np.random.default_rng(0)
    state = [LEAVES, rng.bit_generator.state, *(nesting(rng, 4) for _ in range(100))]
    archive.write(path, WEIGHTS, state)
    assert fingerprint(archive.read(path)) == fingerprint((WEIGHTS, state))


@pytest.mark.parametrize("dtype", [ms.float32, ms.float64, ms.bfloat16, ms.int64, ms.bool_])
def test_tensors_come_back_as_tensors(path, dtype):
    archive.write(path, {}, ms.Tensor([[1, 0]], dtype))
    tensor = archive.read(path)[1]
    assert tensor.dtype == dtype
    assert tensor.astype(ms.float32).asnumpy().tolist() == [[1, 0]]


def test_plain_mindspore_sees_the_weights_alone(path):
    source, target = nn.Dense(300, 2), nn.Dense(300, 2)
    weights = {p.name: p.asnumpy() for p in source.get_parameters()}
    archive.write(path, weights, {"moment": np.ones(3)})
    assert ms.load_param_into_net(target, ms.load_checkpoint(str(path))) == ([], [])
    np.testing.assert_array_equal(target.weight.asnumpy(), weights["weight"])

    weights = {code: np.arange(6).reshape(2, 3).T.astype(code) for code in "?bhilBHILefd"}
    weights["scalar é"] = np.array(0.1)
    archive.write(path, weights, None)
    loaded = {name: p.asnumpy() for name, p in ms.load_checkpoint(str(path)).items()}
    assert fingerprint(loaded) == fingerprint(weights)


def test_every_truncation_and_every_changed_byte_is_noticed_quietly(path, capfd):
    whole = path.read_bytes()
    for index in range(len(whole)):
        path.write_bytes(whole[:index])
        with pytest.raises(CheckpointError, match="is truncated"):
            archive.read(path)
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        with pytest.raises(CheckpointError, match="corrupted" if 24 <= index < 100 else None):
            archive.read(path)
    assert capfd.readouterr() == ("", "")


def test_foreign_newer_malformed_and_absent_files(path, monkeypatch):
    body = path.read_bytes()[:-32].replace(b'"<f4"', b'"|O8"')
    path.write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(CheckpointError, match="malformed"):
        archive.read(path)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 2)
        archive.write(path, WEIGHTS, None)
    with pytest.raises(CheckpointError, match=r"version 2.*Upgrade"):
        archive.read(path)
    ms.save_checkpoint(nn.Dense(2, 2), str(path))
    with pytest.raises(CheckpointError, match=r"not a boat_ms checkpoint.*load_checkpoint"):
        archive.read(path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        archive.read(path.with_name("absent"))


def _cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("weights", "state"),
    [({}, [print]), ({}, np.array([None])), ({}, _cycle()), ({"w": "text"}, 0), ({1: 0.0}, 0)],
)
def test_a_refused_write_leaves_the_old_file_alone(path, weights, state):
    with pytest.raises(BoatError):
        archive.write(path, weights, state)
    assert archive.read(path)[1] == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


CHILD = """
import sys
import numpy as np
from boat_ms._support import archive

class Stalling(list):
    def __iter__(self):
        print("writing", flush=True)
        sys.stdin.read()

archive.write(sys.argv[1], {"w": np.ones(100_000)}, Stalling())
"""


def test_a_kill_in_the_middle_of_a_write_leaves_the_old_file_whole(path):
    root = str(Path(archive.__file__).parents[1])
    with subprocess.Popen(
        [sys.executable, "-c", CHILD, str(path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=path.parent,
        env={**os.environ, "PYTHONPATH": root},
    ) as child:
        assert b"writing\n" in child.stdout
        child.send_signal(signal.SIGKILL)
        assert child.wait() == -signal.SIGKILL
    (partial,) = path.parent.glob(".*.tmp")
    assert partial.stat().st_size > 700_000
    assert fingerprint(archive.read(path)) == fingerprint((WEIGHTS, {"step": 1}))
    archive.write(path, WEIGHTS, {"step": 2})
    assert archive.read(path)[1] == {"step": 2}
