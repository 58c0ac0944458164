"""An import has a file's current bytes, although a write through `mmap` need not change its times."""

import mmap
import os
import tempfile
import time
from pathlib import Path

import pytest

import shepherd as sp
from shepherd.trace.directory import mappings
from shepherd.trace.directory.scan import TICK_NS, Scanner, stamp


@pytest.fixture(params=["disk", "tmpfs"])
def file(request, project):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if request.param == "tmpfs" else project) as directory:
        (path := Path(directory, "data")).write_bytes(b"0")
        yield path


def next_tick():
    time.sleep(2 * TICK_NS / 1e9)


async def imported(file, store):
    next_tick()
    async with sp.open(file.parent, store=store) as scope:
        return await scope.read(file.name)


async def test_a_mapping_that_is_written_before_and_after_an_import(file, tmp_path, backend):
    with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
        memory[:] = b"1"
        assert await imported(file, tmp_path / "store") == b"1"
        memory[:] = b"2"
    assert await imported(file, tmp_path / "store") == b"2"


async def test_a_mapping_that_is_made_read_and_written_between_two_imports(file, tmp_path):
    assert await imported(file, tmp_path / "store") == b"0"
    with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
        memory[0] += 1
    assert await imported(file, tmp_path / "store") == b"1"


@pytest.mark.parametrize("is_recent", [True, False])
async def test_on_a_filesystem_without_leases(project, tmp_path, monkeypatch, is_recent):
    with open(file := project / "README", "r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
        monkeypatch.setattr(mappings, "_WITHOUT_LEASES", [mappings.filesystem_type(opened.fileno())])
        if not is_recent:
            monkeypatch.setattr(mappings, "_WRITEBACK_NS", 0)
        memory[:1] = b"j"
        assert await imported(file, tmp_path / "store") == b"jello\n"
        memory[:1] = b"c"
    assert await imported(file, tmp_path / "store") == b"cello\n"


def test_a_file_on_disk_is_trusted_unless_it_is_open_for_writing(project, tmp_path):
    def is_trusted():
        scanner = Scanner(store.graph.trees)
        scanner.leaf(None, str(file), file.stat().st_mode, "")
        return scanner.settled(stamp(file.stat()))

    next_tick()
    with (
        sp.Store(project, store=tmp_path / "store", create=True) as store,
        open(file := project / "README") as reader,
    ):
        if mappings.filesystem_type(reader.fileno()) in (*mappings._IN_MEMORY, *mappings._WITHOUT_LEASES):
            pytest.skip("needs a --basetemp on a local disk")
        assert is_trusted()
        with open(file, "a"):
            assert not is_trusted()


async def test_the_marks_of_shepherd_on_a_file_are_not_imported(project):
    for name in ("user.shepherd.mark", "user.note"):
        os.setxattr(project / "src", name, b"1")
    async with sp.open(project) as scope:
        with sp.Store(project) as store:
            entry = store.graph.trees.find(scope.head.root, [b"project", b"src"])
    assert entry.xattrs == ((b"user.note", b"1"),)
