"""Seeded noise into the small parsers: each gives a value or a ShepherdError, and both happen."""

import random

import pytest

import shepherd as sp
from shepherd.runtime.agent import textmode
from shepherd.trace.directory import excluded
from shepherd.trace.storage.sizes import parse_size


def noise(pieces, longest):
    rng = random.Random(0)
    return ("".join(rng.choices(pieces, k=rng.randrange(longest))) for _ in range(3000))


def outcomes(parse, texts):
    seen = set()
    for text in texts:
        try:
            seen.add(bool(parse(text)))
        except sp.ShepherdError:
            seen.add("refused")
    return seen


async def test_refs_and_paths(project, root):
    await root.sh("ln -s loop loop; ln -s .. src/up")
    with sp.Store(project) as store:
        refs = noise(["main", "@", "-", "1", "9" * 30, root.head.id[:5], "\0", "\udcff", "٣", "%", "'"], 5)
        assert outcomes(store.commit, refs) == {True, "refused"}
    paths = noise(["src/", "up/", "../", "/", "README", "loop", "~/", "\0", "\udcff", "."], 6)
    assert outcomes(root.head.read, paths) == {True, "refused"}


def test_sizes():
    assert outcomes(parse_size, noise([*"019.KMGiB -e٣", "9" * 40], 6)) == {True, False, "refused"}
    assert [parse_size(text) for text in ("12", "1.5k", "2 GiB")] == [12, 1536, 2 << 30]


def test_fenced_commands():
    replies = noise(["```", "bash", "\n", "\n", "ls", "<<", "E", "`", " ", "\r", "\udcff"], 30)
    assert outcomes(lambda text: textmode.calls(text, []), replies) == {True, False}


def test_ignore_files(project):
    def ignores(text):
        (project / excluded.FILE_NAME).write_text(text, errors="surrogateescape")
        return excluded.rule(str(project), "/store")("src/app.py", False)

    patterns = noise(["src", "/", "*", "**", "[", "]", "!", "\\", "-", "\n", " ", "\udcff", "z-a", "\0"], 8)
    assert outcomes(ignores, patterns) == {True, False, "refused"}


@pytest.mark.parametrize("source", ["(" * 10_000, "x = " + "-" * 100_000 + "1", "#" * 2_000_000], ids=len)
def test_monstrous_source_is_refused(source):
    with pytest.raises(sp.InvalidValue):
        sp.load_task(source, "main")
