"""`.shepherdignore`."""

import os

import pytest
from helpers import out, store_of, write

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def heavy(project):
    write(project / ".shepherdignore", "# large things\r\ndata/\r\n*.bin\r\n")
    write(project / "data" / "set.csv", "1,2\n")
    (project / "src" / "weights.bin").write_bytes(os.urandom(3 << 20))
    return project


async def test_named_paths_are_shown_read_only_and_not_recorded(heavy):
    async with sp.open(heavy) as root:
        await out(root, "echo x > src/new")
        fork = await root.fork()
        assert await out(fork, "cat data/set.csv; wc -c < src/weights.bin") == f"1,2\n{3 << 20}\n"
        for attempt in (
            "echo x > data/set.csv",
            "touch data/new",
            "echo x >> src/weights.bin",
            "rm data/set.csv",
        ):
            assert (await fork.sh(attempt)).exit_code != 0
        with pytest.raises(sp.ShepherdError, match="shepherdignore"):
            await fork.read("src/weights.bin")
        await root.merge(fork)
        assert (await root.apply()).paths == ["src/new"]
    assert (heavy / "src" / "weights.bin").stat().st_size == 3 << 20
    assert (heavy / "data" / "set.csv").read_text() == "1,2\n"
    assert (store_of(heavy) / "store.db").stat().st_size < 1 << 20


async def test_a_path_that_is_no_longer_named_is_no_longer_shown(heavy):
    async with sp.open(heavy, branch="old") as root:
        await out(root, "cat data/set.csv")
    write(heavy / ".shepherdignore", "*.bin\n")
    async with sp.open(heavy, branch="old") as root:
        assert await out(root, "ls data") == ""
    async with sp.open(heavy) as root:
        assert await root.read("data/set.csv") == b"1,2\n"


async def test_too_many_matches_are_refused_with_advice(heavy):
    for number in range(1001):
        (heavy / f"{number}.bin").touch()
    with pytest.raises(sp.LimitExceeded, match="directories"):
        async with sp.open(heavy):
            pass
