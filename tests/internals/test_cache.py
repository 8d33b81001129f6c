"""The disk cache only ever saves time."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from boat_ms._support import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BOAT_MS_CACHE", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def test_a_value_is_found_under_its_own_key_only(folder):
    cache.put(cache.key("a", 1), b"")
    assert cache.get(cache.key("a", 1)) == b""
    assert cache.get(cache.key("a", 2)) is None


def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("BOAT_MS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.put("key", b"value")
    assert len(list((tmp_path / "boat_ms").iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    cache.put("key", b"value")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"value")
    assert cache.get("key") == b"value"


@pytest.mark.parametrize("setting", ["0", "", "file/below"])
def test_without_a_usable_folder_nothing_is_kept(tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("BOAT_MS_CACHE", setting)
    cache.put("key", b"value")
    assert cache.get("key") is None
    assert os.listdir() == ["file"]


def test_a_folder_that_others_can_write_to_is_not_read(folder):
    cache.put("key", b"value")
    folder.chmod(0o777)
    assert cache.get("key") is None


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 350_000)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(100_000))
        os.utime(next(folder.glob(f"{key}.*")), (age, age))
    (folder / "notes.txt").write_bytes(bytes(400_000))
    cache.get("a")
    cache.put("d", bytes(100_000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]
    assert (folder / "notes.txt").exists()


def test_a_reader_never_meets_half_an_entry(folder):
    def rewrite(n):
        cache.put("key", bytes([n]) * 200_000)
        return cache.get("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(len(value) == 200_000 for value in pool.map(rewrite, range(24)))
