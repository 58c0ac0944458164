"""What the agent reads and edits: AGENTS.md, images, and text as people really save it."""

from base64 import b64encode

import pytest
from helpers import call, make_repository, png, write
from model_server import fault
from models.support import work

import shepherd as sp
from shepherd.trace import textfiles

CRLF = "title = café\r\nfirst = 1\r\nsecond = 2\r\nend\r\n".encode()
MIXED = b"title\r\nfirst = 1\nsecond = 2\r\nend\n"
LATIN1 = b"title = caf\xe9\nfirst = 1\n"
UTF16 = CRLF.decode().encode("utf-16")


async def told(project, *calls):
    """The messages of an agent that makes these calls, and the commit at which it ends."""
    async with sp.open(project, model=sp.ScriptedModel([["Look.", *calls], "Done."])) as scope:
        await scope.run(work)
        return scope.messages(), scope.head


@pytest.mark.parametrize(
    ("data", "old", "new", "right"),
    [
        (CRLF, "first = 1", "first = 1\nextra = 5", CRLF.replace(b"1\r\n", b"1\r\nextra = 5\r\n")),
        (CRLF, "\nfirst = 1", "", CRLF.replace(b"first = 1\r\n", b"")),
        (CRLF, "1\nsecond", "1\r\nthird", CRLF.replace(b"second", b"third")),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "a\r\nb\r\n", "a\nb\n", b"a\nb\n"),
        (b"a\nb\n", "a\r\nb", "c\r\nd", b"c\nd\n"),
        (b"a", "a", "a\nb", b"a\nb"),
        (MIXED, "first = 1\nsecond = 2\nend", "first = 3\nsecond = 2\nend", MIXED.replace(b"1", b"3")),
        (MIXED, "title\nfirst = 1\nsecond = 2\n", "new\ntitle\nfirst = 1\nsecond = 2\n", b"new\r\n" + MIXED),
        (b"\xef\xbb\xbfa\n", "a", "é\\1", "\ufeffé\\1\n".encode()),
        (LATIN1, "first", "second", LATIN1.replace(b"first", b"second")),
        (LATIN1, "caf\\xe9", "th\\xe9", LATIN1.replace(b"caf", b"th")),
    ],
)
def test_an_edit_keeps_line_ends_and_other_bytes(data, old, new, right):
    assert textfiles.edit("f", data, old, new, False).data == right


@pytest.mark.parametrize(
    ("data", "old", "new", "cause"),
    [
        (UTF16, "first = 1", "first = 3", "but in UTF-16"),
        (UTF16, "1", "30", "but in UTF-16"),
        ("a = 1".encode("utf-32"), "1", "30", "but in UTF-32"),
        ("a = 1".encode("utf-16-le"), "1", "30", "UTF-16 without a byte order mark"),
        (LATIN1, "first", "première", "such as Latin-1"),
        (LATIN1, "café", "tea", "such as Latin-1"),
        (CRLF, " = ", "=", "3 times, from lines 1, 2, 3"),
        (CRLF, "", "x", "not in f. Copy"),
        (CRLF, "zzz", "x", "not in f. Copy"),
        (CRLF, "first = 1\n  second = 3", "x", "nearest match is at line 2:\nfirst = 1\nsecond = 2\n"),
    ],
)
def test_a_refused_edit_names_its_cause(data, old, new, cause):
    with pytest.raises(sp.ShepherdError, match=cause):
        textfiles.edit("f", data, old, new, False)


async def test_the_agents_tools_keep_a_files_form(project):
    files = {"edited": CRLF, "written": b"\xef\xbb\xbf" + CRLF, "latin1": LATIN1, "utf16": UTF16}
    for name, data in files.items():
        (project / name).write_bytes(data)
    messages, head = await told(
        project,
        call("edit_file", path="edited", old="end", new="more\nend"),
        *(call("write_file", path=name, content="a\né\n") for name in ("written", "latin1", "utf16")),
        call("read_file", path="utf16"),
        call("edit_file", path="src/app.py", old="three=3", new="three=4"),
    )
    changed = {"edited": CRLF.replace(b"end", b"more\r\nend"), "written": "\ufeffa\r\né\r\n".encode()}
    assert {name: head.read(name) for name in files} == files | changed
    *_, latin1, utf16, read, missed = (each.content for each in messages if each.role == "tool")
    assert "Latin-1" in latin1 and "UTF-16" in utf16 and "UTF-16" in read
    assert "line 3:\nthree = 3\n" in missed


async def test_an_image_reaches_the_model_unless_it_is_too_large(project):
    files = {
        "a.png": png(),
        "b.jpg": b"\xff\xd8\xff\xe0\0\x10JFIF\0",
        "c.gif": b"GIF89a\1\0\1\0",
        "d": b"RIFF\x0a\0\0\0WEBPVP8 ",
        "heavy.png": png(noise=4_000_000),
        "tall.png": png(height=9000),
    }
    for name, data in files.items():
        (project / name).write_bytes(data)
    messages, _ = await told(project, *(call("read_file", path=name) for name in files))
    *shown, heavy, tall = (each for each in messages if each.role == "tool")
    assert [(image.media_type, image.data) for each in shown for image in each.images] == [
        (f"image/{kind}", data)
        for kind, data in zip(("png", "jpeg", "gif", "webp"), files.values(), strict=False)
    ]
    assert all("smaller copy" in each.content and not each.images for each in (heavy, tall))


async def test_an_image_that_the_agent_reads_is_in_the_request(scope, server):
    server.script = [("read_file", {"path": "a.png"}), "Done."]
    await scope.write("a.png", png())
    await scope.run(work)
    assert b64encode(png()) in server.sent[1]


@pytest.mark.parametrize("provider", ["openai"])
async def test_a_model_without_vision_is_told_and_goes_on(scope, server):
    def script(body):
        if len(body["messages"]) == 2:
            return ("read_file", {"path": "a.png"})
        return "Done." if "refused the image" in str(body) else fault(400, "image input is not supported")

    await scope.write("a.png", png())
    other = await scope.fork(model="openai:a-vision")
    server.script = [("read_file", {"path": "a.png"}), fault(400, "something else")]
    with pytest.raises(sp.ModelError, match="something else"):
        await other.run(work)
    assert len(server.requests) == 2

    server.script = script
    assert await scope.run(work) == "Done."
    assert not any(message.images for message in scope.messages())
    assert (await scope.replay()).diverged_at is None


@pytest.mark.parametrize(
    ("name", "data"),
    [("AGENTS.md", b"Use tabs.\nTest it.\n"), ("agents.MD", b"\xef\xbb\xbfUse tabs.\r\nTest it.")],
)
async def test_agents_md_is_in_the_system_prompt(project, name, data):
    (project / name).write_bytes(data)
    messages, _ = await told(project)
    assert f'<instructions file="{name}">\nUse tabs.\nTest it.\n</instructions>' in messages[0].content


async def test_agents_md_is_read_from_the_top_of_the_repository_down_and_as_the_task_found_it(project):
    write(project / "CLAUDE.md", "At the top.")
    (project / "AGENTS.md").symlink_to("CLAUDE.md")
    write(project / "src/AGENTS.md", "Further down.")
    make_repository(project)
    model = sp.ScriptedModel([call("bash", command="echo Changed. > AGENTS.md"), "Done."])
    async with sp.open(project / "src", model=model) as scope:
        await scope.run(work.options(system="Mine."))
        system = scope.messages()[0].content
        assert system.index("Mine.") < system.index("At the top.") < system.index("Further down.")
        fork = await scope.fork(scope.log()[-3])
        await fork.resume()
        assert fork.messages()[0].content == system


async def test_an_agents_md_that_cannot_be_used_is_named(project):
    (project / "AGENTS.md").write_bytes("Use tabs.".encode("utf-16"))
    with pytest.warns(match="not given AGENTS.md, as it is UTF-16"):
        messages, _ = await told(project)
    assert "instructions" not in messages[0].content
