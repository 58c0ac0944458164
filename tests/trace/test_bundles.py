"""Moving branches between stores. A bundle may come from anyone."""

import io
import random
import stat

import msgspec
import pytest
from blake3 import blake3
from helpers import cli, json_lines, json_value, out, write

import shepherd as sp
from shepherd.trace.commits import State
from shepherd.trace.events import Imported
from shepherd.trace.exchange import bundle
from shepherd.trace.exchange.unbundle import unbundle
from shepherd.trace.layout import PROJECT
from shepherd.trace.storage.fsck import fsck
from shepherd.trace.storage.trees import EMPTY, Entry


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other").mkdir()
    return tmp_path / "other"


def silent(*_):
    pass


def exported(store, ref):
    bundle.export(store, ref, [], file := io.BytesIO())
    return file.getvalue()


async def test_a_branch_moves_whole_and_then_only_what_is_missing(project, other, tmp_path):
    async with sp.open(project, branch="work") as root:
        await out(side := await root.fork(), "head -c 1500000 /dev/urandom > noise; ln -s noise link")
        await root.merge(side)
        await out(root, "cd src; export A=1")
        root.annotate(score=1)
        base = root.head.id
    cli(project, "export", "work", "--format", "bundle", "-o", first := tmp_path / "first")
    cli(project, "exec", "work", "--", "echo more > more")
    cli(project, "export", "work", "--base", base, "-o", second := tmp_path / "second")
    assert second.stat().st_size < 5000 < 1_500_000 < first.stat().st_size

    assert "lacks" in cli(other, "import", second, status=1).stderr
    assert [json_value(other, "import", file)["commits"] for file in (first, second, first)] == [6, 2, 0]
    assert json_lines(other, "log", "work") == json_lines(project, "log", "work")
    assert (
        cli(other, "exec", "work", "--", "echo $A; cat more; wc -c < ../link").stdout == "1\nmore\n1500000\n"
    )
    cli(other, "fsck")

    cli(project, "exec", "work", "--", "true")
    cli(project, "export", "work", "-o", first)
    assert "--name" in cli(other, "import", first, status=1).stderr
    cli(other, "import", first, "--name", "theirs")


FLOW = """
    import pathlib, shepherd as sp
    pathlib.Path(__file__).with_name("was-loaded").touch()

    @sp.task
    async def flow() -> str:
        return (await sp.sh("echo resumed")).stdout
"""


def test_an_imported_branch_loads_no_code(project, other, tmp_path):
    for directory in (project, other):
        write(directory / "flow.py", FLOW)
    cli(project, "run", "flow.py:flow")
    (project / "was-loaded").unlink()
    cli(project, "export", "main@2", "-o", file := tmp_path / "file")
    cli(other, "import", file)
    for command in ("resume", "replay"):
        assert "was imported" in cli(other, command, "main", status=1).stderr
    assert not list(tmp_path.glob("*/was-loaded"))
    assert cli(other, "resume", "main", "--task", "flow.py:flow", "-q").stdout == "resumed\n\n"


def crafted(trees):
    file = Entry(stat.S_IFREG | 0o644, ref=trees.objects.put(b""))
    deep = wide = trees.update(EMPTY, {b"f": file})
    for _ in range(300):
        deep = trees.update(EMPTY, {b"d": deep})
    for _ in range(12):
        wide = trees.update(EMPTY, {b"%d" % n: wide for n in range(10)})
    contents = {
        "called": {b"..": file},
        "called b'a/b'": {b"a/b": file},
        "device": {b"disk": Entry(stat.S_IFBLK | 0o666)},
        "attribute": {b"f": msgspec.structs.replace(file, xattrs=((b"user.overlay.redirect", b"/"),))},
        "as long as": {b"f": msgspec.structs.replace(file, size=5)},
        "nested": {b"d": deep},
        "holds over": {b"d": wide},
    }
    return {message: trees.update(EMPTY, entries) for message, entries in contents.items()} | {
        "no snapshot": Entry(stat.S_IFLNK | 0o777, ref=b"/")
    }


async def test_trees_that_could_do_harm_are_refused(project, other, root):
    with sp.Store(project) as source, sp.Store(other, create=True) as target:
        trees = source.graph.trees
        for message, entry in crafted(trees).items():
            top = trees.update(source.commit("main").root, {PROJECT: entry})
            commit = source.graph.append(None, Imported(), State(top.ref, top.tree))
            with pytest.raises(sp.StoreCorrupt, match=message):
                unbundle(target, io.BytesIO(exported(source, commit.id)), None, silent)
        assert target.branches() == {} and fsck(target, silent).commits == 0


def sealed(records):
    """A bundle with a right checksum, whatever it holds."""
    data = bundle.MAGIC + b"".join(
        len(each).to_bytes(4) + each for each in map(msgspec.msgpack.encode, records)
    )
    end = msgspec.msgpack.encode(bundle.End(blake3(data).digest()))
    return data + len(end).to_bytes(4) + end


ODD = [
    None,
    -1,
    0,
    1,
    7,
    1 << 63,
    1.5,
    float("nan"),
    "",
    "@",
    b"",
    b"x" * 32,
    [],
    [[]],
    {},
    True,
    b"[]",
    b"{",
    b"[" * 9999,
]
ODD += [
    b'{"usage":3}',
    b'{"scopes":{"a":99}}',
    b'{"task":[]}',
    b'{"\\ud800":"\\ud800"}',
    b'{"seconds":1e999}',
]


async def test_mangled_bundles_are_refused_or_leave_a_sound_store(project, tmp_path, root, scale):
    @sp.task
    async def work() -> None:
        await sp.sh("export A=1; seq 200 > f")
        await sp.current().read("f")
        await sp.current().merge(await sp.current().fork())

    await root.run(work)
    rng, refused = random.Random(0), 0
    with sp.Store(project) as source:
        whole = exported(source, "main")
    records = [
        msgspec.msgpack.decode(msgspec.msgpack.encode(r)) for r in bundle.read_records(io.BytesIO(whole))
    ]
    for number in range(rounds := scale(150, 5000)):
        at, changed = rng.randrange(len(whole)), [list(record) for record in records]
        victim = rng.choice([changed[0], *changed[-8:], rng.choice(changed)])
        victim[rng.randrange(len(victim))] = rng.choice(ODD)
        shuffled = [*records[:1], *rng.sample(records[1:], len(records) - 2)]
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        data = [whole[:at], flipped, sealed(shuffled), sealed(changed), sealed(changed)][number % 5]
        with sp.Store(project, store=tmp_path / f"store{number % 7}", create=True) as target:
            try:
                unbundle(target, io.BytesIO(data), name := f"b{number}", silent)
            except sp.ShepherdError:
                refused += 1
                assert name not in target.branches()
            else:
                assert number % 5 > 1, "plain damage went unnoticed"
                assert target.usage(name).calls >= 0 and target.annotations(name) is not None
                assert fsck(target, silent).problems == []
    assert rounds * 0.7 < refused < rounds


async def test_a_missing_object_is_blamed_on_the_bundle_wherever_the_store_is(project, root, tmp_path):
    with sp.Store(project) as source:
        records = list(bundle.read_records(io.BytesIO(exported(source, "main"))))
    lacking = sealed([each for each in records if getattr(each, "data", None) != b"hello\n"])
    with (
        sp.Store(project, store=tmp_path / "bundler", create=True) as target,
        pytest.raises(
            sp.StoreCorrupt, match=r"bundle is damaged: Object \w+ is missing.*Nothing was imported"
        ),
    ):
        unbundle(target, io.BytesIO(lacking), None, silent)


def test_a_newer_format_and_a_huge_record_are_refused(other):
    with sp.Store(other, create=True) as store:
        for data, message in (
            (sealed([["header", bundle.FORMAT + 1, "anything"]]), "Upgrade"),
            (bundle.MAGIC + b"\xff\xff\xff\xff", "MiB long"),
            (b"PK\x03\x04", "not a bundle"),
        ):
            with pytest.raises(sp.ShepherdError, match=message):
                unbundle(store, io.BytesIO(data), None, silent)
