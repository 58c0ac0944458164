"""The log says why a fork was slow."""

import asyncio
import logging
import re

import pytest
from helpers import cli, until

import shepherd as sp


@pytest.fixture
def logged(caplog):
    """Gives the groups of each message of a logger that matches a pattern."""
    caplog.set_level(logging.DEBUG, "shepherd")

    def find(module, pattern):
        records = [each for each in caplog.records if each.name.startswith("shepherd.sandbox.")]
        assert all(each.levelno == logging.DEBUG for each in records)
        own = [each for each in records if each.name == f"shepherd.sandbox.{module}"]
        return [found for each in own for found in re.findall(pattern, each.getMessage())]

    return find


async def test_a_backend_starts_once(project, backend, logged):
    async with sp.open(project) as root:
        await root.sh("true")
        await (await root.fork()).sh("true")
    name = {"overlay": "HostBackend", "portable": "PortableBackend"}[backend]
    assert logged("backends", r"Started the backend (\w+) .* in [\d.]+ ms") == [name]


async def test_a_layer_that_left_the_cache_is_written_again(project, logged, caplog):
    async with sp.open(project, backend="overlay", branch="b") as root:
        await root.sh("rm -r README src; head -c 1000 /dev/zero | tee one > two")
        await until(lambda: logged("overlay.layers", r"Wrote .* 2000 bytes"))
        caplog.clear()
        await (await root.fork()).sh("true")
        assert not logged("overlay.layers", ".+")
    cli(project, "gc", "--cache")
    async with sp.open(project, backend="overlay", branch="b") as root:
        await root.sh("true")
    assert logged("overlay.layers", "is not in the cache")
    assert logged("overlay.layers", r"Wrote .*: (\d+) files, (\d+) bytes, [\d.]+ ms") == [("2", "2000")]


async def test_a_squash_is_logged(project, logged):
    async with sp.open(project, backend="overlay") as root:
        for number in range(8):
            await root.sh(f"touch {number}")
            await (await root.fork()).sh("true")
    assert logged("overlay.layers", r"Squashing (\d+) layers") == ["8"]


async def test_the_layers_of_an_image_are_logged(project, rootfs, owners, logged):
    async with sp.open(project, image=rootfs) as root:
        await root.sh("true")
    assert logged("overlay.layers", r"Wrote .*: [1-9]\d* files")


async def test_many_forks_at_once_find_no_spare(project, backend, logged):
    async with sp.open(project) as root:
        await root.sh("true")
        forks = [await root.fork() for _ in range(5)]
        await asyncio.gather(*(fork.sh("true") for fork in forks))
    assert logged({"overlay": "overlay.spares", "portable": "portable.backend"}[backend], "No spare sandbox")


async def test_restarted_processes_are_named_without_their_arguments(project, backend, logged):
    async with sp.open(project) as root:
        await root.sh("sleep 100 &")
        assert not logged("supervised", ".+")
        await (await root.fork()).sh("true")
    assert logged("supervised", r"Brought back (\d+) .* in [\d.]+ ms: (.*)\.") == [("1", "sleep")]


async def test_a_portable_directory_is_updated(project, logged, caplog):
    async with sp.open(project, backend="portable") as root:
        await root.sh("rm -r README src; head -c 1000 /dev/zero | tee one > two")
        caplog.clear()
        await (await root.fork()).sh("true")
    assert logged("portable.slots", r"Updated .*: (\d+) files, (\d+) bytes, [\d.]+ ms") == [("2", "2000")]


def test_the_log_is_silent_by_default(project, backend):
    cli(project, "new", "b")
    cli(project, "gc", "--cache")
    done = cli(project, "exec", "b", "--", "echo ran")
    assert (done.stdout, done.stderr) == ("ran\n", "")
