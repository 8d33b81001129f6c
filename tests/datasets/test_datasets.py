import gzip
import hashlib
import http.server
import io
import itertools
import json
import struct
import threading
import urllib.request
import zipfile
from collections import Counter

import numpy as np
import pytest
import sklearn.datasets
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from boat_ms.datasets import (
    FewShotTasks,
    SinusoidTasks,
    _clinc150,
    _download,
    _fashion_mnist,
    _omniglot,
    corrupt_labels,
    load_clinc150,
    load_digits,
    load_fashion_mnist,
    load_omniglot,
)
from boat_ms.errors import BoatError, BoatFileNotFoundError, BoatValueError

IMAGES = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)
LABELS = np.array([9, 0, 4], np.uint8)
IMAGES_FILE, LABELS_FILE = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def drawing(rows_of_ink):
    paper = np.ones((105, 105), bool)
    paper[:rows_of_ink] = False
    file = io.BytesIO()
    Image.fromarray(paper).save(file, "PNG")
    return file.getvalue()


def omniglot_files(part):
    """Two characters for each alphabet, drawn twice. Later names have more ink."""
    alphabets = ["Greek", "Latin"] if part == "background" else ["Angelic"]
    names = [
        f"images_{part}/{alphabet}/character0{character}/{person}.png"
        for alphabet, character, person in itertools.product(alphabets, (1, 2), (1, 2))
    ]
    files = {name: drawing(10 * place) for place, name in enumerate(names, 1)}
    return {f"__MACOSX/{names[0]}": b"junk", **dict(reversed(files.items()))}


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


FASHION = {IMAGES_FILE: gzip.compress(idx(IMAGES)), LABELS_FILE: gzip.compress(idx(LABELS))}
ZIPS = {f"images_{p}.zip": zipped(omniglot_files(p)) for p in ("background", "evaluation")}
GROUPS = {"travel": ["visa", "book"], "auto": ["tyre"]}
TEXTS = {
    "train": [["is my tyre flat", "tyre"], ["a café visa?", "visa"]],
    "val": [["get me a room", "book"]],
    "test": [["visa", "visa"]],
    "oos_train": [["who won", "oos"]],
}
CLINC = {"data_full.json": json.dumps(TEXTS).encode(), "domains.json": json.dumps(GROUPS).encode()}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        if name not in self.server.files:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len({**FASHION, **ZIPS, **CLINC}[name])))
        self.end_headers()
        self.wfile.write(self.server.files[name])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server in place of the official sources, and an empty cache."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = {**FASHION, **ZIPS, **CLINC}, []
        server.url, server.cache = f"http://127.0.0.1:{server.server_port}", tmp_path / "cache"
        monkeypatch.setenv("BOAT_MS_DATA", str(server.cache))
        no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        monkeypatch.setattr(_download, "urlopen", no_proxy.open)
        for module, files in ((_fashion_mnist, FASHION), (_omniglot, ZIPS), (_clinc150, CLINC)):
            monkeypatch.setattr(module, "_SOURCE", server.url)
            for name, content in files.items():
                monkeypatch.setitem(module._MD5, name, hashlib.md5(content).hexdigest())
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_digits_are_scikit_learns():
    ours, theirs = load_digits(), sklearn.datasets.load_digits(return_X_y=True)
    assert_array_equal(ours[0], theirs[0])
    assert_array_equal(ours[1], theirs[1])
    assert (ours[0].dtype, ours[1].dtype) == (np.float32, np.int32)


class TestClinc150:
    def test_downloads_once_and_numbers_every_split_alike(self, server):
        train, validation = load_clinc150(), load_clinc150(split="validation")
        assert sorted(server.requests) == sorted(CLINC)
        assert train.texts.tolist() == ["is my tyre flat", "a café visa?"]
        assert train.intent_names == validation.intent_names == ("book", "tyre", "visa")
        assert train.domain_names == ("auto", "travel")
        assert_array_equal(train.intents, np.int32([1, 2]), strict=True)
        assert_array_equal(train.domains, np.int32([0, 1]), strict=True)
        assert (validation.intents.tolist(), validation.domains.tolist()) == ([0], [1])

    def test_a_named_folder_is_only_read(self, server, tmp_path):
        with pytest.raises(BoatFileNotFoundError, match=r"(?s)data_full\.json.*domains\.json"):
            load_clinc150(tmp_path)
        text = json.dumps(TEXTS, ensure_ascii=False).encode("utf-8-sig")  # as Notepad saves it
        write(tmp_path, CLINC | {"data_full.json": text})
        assert load_clinc150(tmp_path).texts[1] == "a café visa?" and not server.requests
        with pytest.raises(BoatValueError, match="Name the folder"):
            load_clinc150(tmp_path / "domains.json")
        with pytest.raises(BoatValueError, match="'validation'"):
            load_clinc150(tmp_path, split="val")

    @pytest.mark.parametrize(
        ("name", "content"),
        [
            *(("data_full.json", x) for x in (b"", b"\xff\xfe\x00", b"[]", b"{}", b'{"train": 3}')),
            ("data_full.json", b'{"train": [["no intent"]]}'),
            ("data_full.json", b'{"train": [["a", "unknown"]]}'),
            ("domains.json", b'{"auto": "tyre"}'),
            ("domains.json", b'{"auto": ["tyre", "visa"], "travel": ["visa"]}'),
        ],
    )
    def test_a_damaged_file_is_named(self, tmp_path, name, content):
        with pytest.raises(BoatValueError, match=f"{name} is damaged"):
            load_clinc150(write(tmp_path, CLINC | {name: content}))


@pytest.mark.usefixtures("server")
class TestFashionMnist:
    @pytest.mark.parametrize(("split", "prefix"), [("train", "train"), ("test", "t10k")])
    @pytest.mark.parametrize(
        ("suffix", "pack"), [(".gz", gzip.compress), ("", bytes), (".gz", bytes)]
    )
    def test_reads_gzipped_and_plain(self, tmp_path, split, prefix, suffix, pack):
        files = {
            f"{prefix}-images-idx3-ubyte{suffix}": pack(idx(IMAGES)),
            f"{prefix}-labels-idx1-ubyte{suffix}": pack(idx(LABELS)),
        }
        images, labels = load_fashion_mnist(str(write(tmp_path, files)), split=split)
        assert_array_equal(images, IMAGES, strict=True)
        assert_array_equal(labels, LABELS.astype(np.int32), strict=True)
        assert images.flags.writeable

    @pytest.mark.parametrize(
        "content",
        [
            b"",
            b"<html>",
            idx(LABELS),
            idx(IMAGES)[:-1],
            idx(IMAGES) + b"0",
            FASHION[IMAGES_FILE][:99],
        ],
        ids=["empty", "page", "labels", "short", "long", "cut gzip"],
    )
    def test_damaged_files_are_named(self, tmp_path, content):
        with pytest.raises(BoatValueError, match=f"{IMAGES_FILE} is damaged"):
            load_fashion_mnist(write(tmp_path, {**FASHION, IMAGES_FILE: content}))

    def test_unequal_counts_and_unknown_splits(self, tmp_path):
        with pytest.raises(BoatValueError, match="3 train images but 2 labels"):
            load_fashion_mnist(write(tmp_path, {**FASHION, LABELS_FILE: idx(LABELS[:2])}))
        with pytest.raises(BoatValueError, match="split"):
            load_fashion_mnist(tmp_path, split="val")

    def test_a_label_of_no_class_is_damage(self, tmp_path):
        with pytest.raises(BoatValueError, match=f"{LABELS_FILE} is damaged.*label 10"):
            load_fashion_mnist(write(tmp_path, {**FASHION, LABELS_FILE: idx(LABELS + 1)}))

    def test_the_root_must_be_a_folder(self, tmp_path):
        for root, reason in (write(tmp_path, FASHION) / IMAGES_FILE, "is a file"), (3, "a path"):
            with pytest.raises(BoatError, match=reason):
                load_fashion_mnist(root)


class TestDownload:
    def test_the_cache_is_filled_once(self, server):
        for _ in range(2):
            assert_array_equal(load_fashion_mnist()[0], IMAGES)
        assert server.requests == list(FASHION)
        assert {path.name for path in (server.cache / "fashion-mnist").iterdir()} == set(FASHION)

    def test_a_named_folder_is_filled_only_on_request(self, server, tmp_path):
        folder = write(tmp_path / "mine", {IMAGES_FILE: FASHION[IMAGES_FILE]})
        with pytest.raises(BoatFileNotFoundError) as raised:
            load_fashion_mnist(folder)
        message = str(raised.value)
        assert str(folder) in message and LABELS_FILE in message and IMAGES_FILE not in message
        with pytest.raises(BoatFileNotFoundError):
            load_fashion_mnist(download=False)
        assert server.requests == []
        assert_array_equal(load_fashion_mnist(folder, download=True)[1], LABELS)
        assert server.requests == [LABELS_FILE]

    def test_a_mirror_replaces_the_source(self, server):
        with pytest.raises(BoatFileNotFoundError, match="404"):
            load_fashion_mnist(mirror=f"{server.url}/elsewhere/")
        assert server.requests == [f"elsewhere/{IMAGES_FILE}"]

    @pytest.mark.parametrize("fault", ["absent", "cut", "altered"])
    def test_a_failed_download_leaves_nothing_and_can_be_retried(self, server, fault):
        whole = server.files.pop(LABELS_FILE)
        if fault != "absent":
            server.files[LABELS_FILE] = whole[:9] if fault == "cut" else whole[::-1]
        with pytest.raises(BoatFileNotFoundError, match=f"{server.url}/{LABELS_FILE}"):
            load_fashion_mnist()
        assert [path.name for path in (server.cache / "fashion-mnist").iterdir()] == [IMAGES_FILE]
        server.files[LABELS_FILE] = whole
        assert_array_equal(load_fashion_mnist()[1], LABELS)

    def test_no_network_says_which_files_go_where(self, server, monkeypatch):
        def offline(url, timeout):
            raise OSError("Network is unreachable")

        monkeypatch.setattr(_download, "urlopen", offline)
        with pytest.raises(BoatFileNotFoundError) as raised:
            load_omniglot()
        assert all(part in str(raised.value) for part in [*ZIPS, str(server.cache / "omniglot")])

    def test_the_cache_follows_xdg(self, tmp_path, monkeypatch):
        monkeypatch.delenv("BOAT_MS_DATA", raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert _download.data_folder(None, "omniglot") == tmp_path / "boat_ms" / "omniglot"


@pytest.mark.usefixtures("server")
class TestOmniglot:
    def test_zips(self, tmp_path):
        folder = write(tmp_path / "zips", ZIPS)
        data = load_omniglot(folder)
        assert (data.images.shape, data.images.dtype) == ((6, 2, 28, 28), np.uint8)
        assert data.is_background.tolist() == [True] * 4 + [False] * 2
        assert data.alphabet_names[data.alphabet][::2].tolist() == ["Greek", "Latin", "Angelic"]
        assert data.character.tolist() == ["character01", "character02"] * 3
        rows_of_ink = data.images.mean(axis=(2, 3)).ravel() / 255 * 105
        assert_allclose(rows_of_ink, [*range(10, 90, 10), *range(10, 50, 10)], atol=0.5)
        assert load_omniglot(folder, size=8).images.shape == (6, 2, 8, 8)
        assert {path.name for path in folder.iterdir()} == set(ZIPS)

    def test_every_form_gives_the_same_data(self, tmp_path, server):
        expected = load_omniglot(write(tmp_path / "zips", ZIPS))
        unpacked = {**omniglot_files("background"), **omniglot_files("evaluation")}
        cache = server.cache / "omniglot"
        for root in (
            write(tmp_path / "png", unpacked),
            None,
            None,
            cache,
            cache / "omniglot28.npz",
        ):
            for name, array in vars(load_omniglot(root)).items():
                assert_array_equal(array, getattr(expected, name), strict=True)
        assert server.requests == list(ZIPS)

    @pytest.mark.parametrize(
        ("content", "reason"),
        [
            (b"<html>", "not a zip"),
            (zipped({}), "no files"),
            (zipped({"a/b/c/1.png": b"junk"}), "1.png"),
            (zipped({"a/b/c/1.png": drawing(1)}), "b/c has 1 drawings"),
        ],
        ids=["page", "empty", "bad png", "incomplete"],
    )
    def test_damaged_zips(self, tmp_path, content, reason):
        with pytest.raises(BoatValueError, match=f"images_evaluation.zip.*{reason}"):
            load_omniglot(write(tmp_path, {**ZIPS, "images_evaluation.zip": content}))

    def test_bad_npz_files(self, tmp_path):
        good, path = vars(load_omniglot(write(tmp_path, ZIPS))), tmp_path / "mine.npz"
        with pytest.raises(BoatFileNotFoundError):
            load_omniglot(path)
        for arrays in (
            {"images": good["images"]},
            {**good, "images": good["images"] / 255},
            {**good, "is_background": good["is_background"][1:]},
            {**good, "is_background": good["is_background"].astype(int)},
            {**good, "character": good["character"].astype(object)},
        ):
            np.savez(path, **arrays)
            with pytest.raises(BoatValueError, match="cannot be read"):
                load_omniglot(path)
        np.savez(path, **good)
        with pytest.raises(BoatValueError, match="size=14"):
            load_omniglot(path, size=14)
        with pytest.raises(BoatValueError, match="both zips"):
            load_omniglot(tmp_path / "images_background.zip")


class TestFewShotTasks:
    @pytest.mark.parametrize("seed", range(5))
    def test_tasks_are_well_formed_with_uneven_classes(self, seed):
        rng = np.random.default_rng(seed)
        classes = rng.permutation(np.repeat(list("abcdef"), rng.integers(5, 12, 6)))
        ids = np.arange(len(classes))[:, None]
        sampler = FewShotTasks(ids, classes, ways=4, shots=2, queries=3, tasks=8, seed=seed)
        support, query = sampler.batch(0)
        assert len(support) == len(query) == 8
        for (xs, ys), (xq, yq) in zip(support, query, strict=True):
            assert (xs.dtype, ys.dtype) == (np.float32, np.int32)
            assert (np.bincount(ys).tolist(), np.bincount(yq).tolist()) == ([2] * 4, [3] * 4)
            drawn = np.concatenate([xs, xq]).ravel().astype(int)
            assert len(set(drawn)) == 20
            assert len(set(zip(classes[drawn], [*ys, *yq], strict=True))) == 4
            assert len(set(classes[drawn])) == 4

    def test_every_assignment_is_equally_likely(self):
        support, _ = FewShotTasks(np.arange(9).reshape(3, 3, 1), ways=2, tasks=10_800).batch(0)
        counts = Counter(tuple(x.ravel()) for x, _ in support)
        assert len(counts) == 9 * 6
        assert all(abs(count - 200) < 4 * 200**0.5 for count in counts.values())

    def test_a_rotation_is_a_class_of_its_own(self):
        images = np.zeros((1, 4, 2, 2), np.uint8)
        images[..., 0, 0] = 255
        support, query = FewShotTasks(images, ways=4, shots=2, tasks=3, rotations=True).batch(0)
        for (xs, _), (xq, _) in zip(support, query, strict=True):
            assert xs.shape == (8, 1, 2, 2) and xs.max() == 1
            corners = np.hstack([x.reshape(4, 2, 4).argmax(-1) for x in (xs, xq)])
            assert sorted(corners.tolist()) == [[corner] * 4 for corner in range(4)]
        assert (images[..., 0, 0] == 255).all()

    @pytest.mark.parametrize(
        ("options", "reason"),
        [
            ({"ways": 7}, "there are 6"),
            ({"shots": 3}, "only 4 examples"),
            ({"rotations": True}, "square"),
            ({"labels": [0, 1]}, "one class for each"),
            ({"tasks": 0}, "tasks"),
            ({"queries": 1.0}, "queries"),
            ({"seed": -1}, "seed"),
            ({"images": np.zeros((6, 4))}, "shape"),
            ({"images": [[1], [1, 2]]}, "equal length"),
            ({"images": object()}, "numbers"),
        ],
    )
    def test_bad_options(self, options, reason):
        with pytest.raises(BoatError, match=reason):
            FewShotTasks(**{"images": np.zeros((6, 4, 2, 3)), **options})


@pytest.mark.parametrize("make", [SinusoidTasks, lambda **kw: FewShotTasks(*load_digits(), **kw)])
def test_samplers_repeat_for_a_seed_and_differ_otherwise(make):
    def inputs(batches):
        return [support[0][0].tobytes() + query[0][0].tobytes() for support, query in batches]

    sampler = make(batches=3)
    first = inputs(sampler)
    assert len(set(first)) == 3
    assert first == inputs(sampler) == inputs(itertools.islice(make(), 3))
    assert first[2:] == inputs([sampler.batch(2)])
    assert not set(first) & set(inputs(make(batches=3, seed=1)))


def test_a_tasks_points_lie_on_one_sinusoid_of_the_papers_family():
    support, query = SinusoidTasks(shots=5, queries=7, tasks=500).batch(0)
    waves = []
    for (xs, ys), (xq, yq) in zip(support, query, strict=True):
        assert (xs.shape, yq.shape, xs.dtype, ys.dtype) == ((5, 1), (7, 1), np.float32, np.float32)
        x, y = np.vstack([xs, xq]).astype(float), np.vstack([ys, yq]).ravel()
        basis = np.hstack([np.sin(x), -np.cos(x)])
        fit = np.linalg.lstsq(basis, y, rcond=None)[0]
        assert_allclose(basis @ fit, y, atol=1e-5)
        waves.append([np.hypot(*fit), np.arctan2(fit[1], fit[0]), x[0, 0]])
    assert_allclose(np.min(waves, axis=0), [0.1, 0, -5], atol=0.1)
    assert_allclose(np.max(waves, axis=0), [5, np.pi, 5], atol=0.1)


class TestCorruptLabels:
    @pytest.mark.parametrize("fraction", [0, 0.25, 1])
    @pytest.mark.parametrize("dtype", [np.uint8, np.int32])
    def test_exactly_the_masked_labels_are_wrong(self, fraction, dtype):
        labels = np.arange(200, dtype=dtype)
        noisy, wrong = corrupt_labels(labels, fraction, seed=1)
        assert_array_equal(noisy != np.arange(200), wrong)
        assert wrong.sum() == 200 * fraction and noisy.dtype == dtype and noisy.max() < 200
        assert_array_equal(labels, np.arange(200))
        assert_array_equal(noisy, corrupt_labels(labels, fraction, seed=1)[0])

    def test_other_classes_are_equally_likely(self):
        noisy, _ = corrupt_labels(np.ones(3000, int), 1, classes=4)
        assert_allclose(np.bincount(noisy), [1000, 0, 1000, 1000], rtol=0.1)

    def test_nothing_to_corrupt_needs_no_second_class(self):
        assert corrupt_labels([0, 0], 0)[0].tolist() == [0, 0]

    @pytest.mark.parametrize(
        ("labels", "fraction", "classes"),
        [
            ([0, 1], 50, None),
            ([0, 1], np.nan, None),
            ([0.0, 1.0], 0.5, None),
            ([-1, 1], 0.5, None),
            ([[0, 1]], 0.5, None),
            ([0, 0], 0.5, None),
            ([0, 5], 0.5, 3),
            (np.zeros(2, np.uint8), 0.5, 300),
        ],
    )
    def test_bad_arguments(self, labels, fraction, classes):
        with pytest.raises(BoatValueError):
            corrupt_labels(labels, fraction, classes=classes)
