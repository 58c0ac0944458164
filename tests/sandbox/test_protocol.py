"""The messages between the runtime and its helpers."""

import errno
import os
import socket
import subprocess
import sys
from typing import get_args, get_type_hints, is_typeddict

import msgspec
import pytest

import shepherd as sp
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.helper import failure, messages, wire
from shepherd.sandbox.helper.command import spawn

TYPES = {get_args(get_type_hints(kind)["op"])[0]: kind for kind in get_args(messages.Message)}


def test_each_message_has_an_op_of_its_own():
    with_op = [
        kind for kind in vars(messages).values() if is_typeddict(kind) and "op" in kind.__annotations__
    ]
    assert set(TYPES.values()) == set(with_op)


async def test_real_messages_have_their_declared_types(project, backend, monkeypatch):
    seen = []
    pack, unpack = wire.pack, wire.unpack
    monkeypatch.setattr(wire, "pack", lambda message: seen.append(message) or pack(message))
    monkeypatch.setattr(wire, "unpack", lambda body: seen.append(unpack(body)) or seen[-1])
    async with sp.open(project) as root:
        await root.sh("sleep 100 & ln README linked")
        await (await root.fork()).sh("true")
    assert {"run", "exited", "separate_links", "links_separated", "thaw"} <= {each["op"] for each in seen}
    for message in seen:
        kind = TYPES[message["op"]]
        assert message.keys() == kind.__annotations__.keys()
        msgspec.convert(message, kind)


def test_a_helper_starts_without_importing_the_types():
    source = os.path.dirname(os.path.dirname(sp.__file__))
    code = (
        f"import sys; sys.path.append({source!r}); "
        "from shepherd.sandbox.helper import ids, reaper, zygote; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True).split()
    assert "shepherd.sandbox.helper.supervisor" in loaded
    assert not {"typing", "logging", messages.__name__} & set(loaded)


async def raised_for(error):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(sp.SandboxUnavailable) as raised:
        wire.send(theirs.fileno(), failure.report(error))
        await Channel(ours).receive()
    return raised.value


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")  # A helper is not.
async def test_the_remedy_follows_from_the_step_whatever_the_path(tmp_path):
    with pytest.raises(OSError) as missing_shell:
        spawn(str(tmp_path / "shell"), ["shell"], {}, [])
    error = await raised_for(missing_shell.value)
    assert error.cause == f"The sandbox cannot start ({tmp_path}/shell: No such file or directory)."
    assert error.hint.startswith("bash is missing")

    error = await raised_for(OSError(errno.ENOENT, "No such file or directory", "/opt/bash"))
    assert error.hint.startswith("Mend that")


async def test_a_missing_file_has_a_cause_and_a_hint(root):
    with pytest.raises(FileNotFoundError) as raised:
        root.head.read("absent")
    assert (raised.value.cause, raised.value.hint) == (
        "There is no file absent.",
        "Relative paths start at the project.",
    )
