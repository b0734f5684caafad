"""The kernel cache on disk."""

import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from fusec.targets import cache

COUNT_COMPILES = """
    from fusec.targets.cpu import engine
    x = np.arange(1e6, dtype="f4")
    assert fusec.jit(lambda x: (x * 2).max())(x) == 1999998
    print(engine.compiled_count)
"""
KEY = cache.key_of("a kernel")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_second_process_compiles_nothing_and_a_damaged_entry_does_no_harm(folder):
    def compiles():
        return int(run_python(COUNT_COMPILES))

    with ThreadPoolExecutor() as pool:
        assert max(pool.map(lambda _: compiles(), range(3))) > 0
    assert compiles() == 0
    first, *others = sorted(folder.glob("fusec_*"))
    for entry in others:
        entry.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-9])
    assert compiles() > 0
    assert compiles() == 0


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert int(run_python(COUNT_COMPILES, FUSEC_CACHE_DIR=str(tmp_path / "file" / "cache"))) > 0


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_write_that_is_cut_short_is_not_read_and_leaves_no_other_file(folder, is_killed):
    """A limit on the size of files stands for a full disk, or kills the writer half-way."""
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
            cache.write(KEY, bytes(10_000))
            status = 0
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ * is_killed
    assert (folder / KEY).stat().st_size == 5000
    assert cache.read(KEY) is None
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"
    assert sorted(each.name for each in folder.iterdir()) == [KEY, f"tally-{os.geteuid()}"]


def test_files_are_private_in_a_folder_that_is_not(folder):
    folder.chmod(0o777)
    cache.write(KEY, b"code")
    assert {each.stat().st_mode & 0o777 for each in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o777


def test_somebody_else_s_entry_is_neither_run_nor_deleted(folder, monkeypatch):
    cache.write(KEY, b"code")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.read(KEY) is None
    assert cache.key_of("a kernel") != KEY
    cache._trim(folder, 0)
    assert (folder / KEY).exists()


@pytest.mark.parametrize("damage", ["opened to others", "link", "pipe"])
def test_an_entry_that_others_could_have_changed_is_replaced(folder, damage):
    cache.write(KEY, b"code")
    if damage == "opened to others":
        for each in folder.iterdir():
            each.chmod(0o666)
    else:
        moved = (folder / KEY).rename(folder / "moved")
        (folder / KEY).symlink_to(moved) if damage == "link" else os.mkfifo(folder / KEY, 0o600)
    assert cache.read(KEY) is None
    cache.write(KEY, b"new code")
    assert cache.read(KEY) == b"new code"


def test_it_is_bounded_and_keeps_what_is_used_and_what_is_not_its_own(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    (notes := folder / "fusec_notes").write_text("mine")
    cache.write(KEY, b"code")
    for n in range(300):
        cache.write(key := cache.key_of(n), bytes(n * 100))
        os.utime(folder / key, (n, n))
        assert cache.read(KEY) == b"code"
        assert sum(each.stat().st_size for each in folder.iterdir()) <= cache.MOST_BYTES
    assert cache.read(key) == bytes(n * 100)
    assert cache.read(cache.key_of(0)) is None
    assert notes.read_text() == "mine"
