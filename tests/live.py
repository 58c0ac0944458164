"""A Python process in a sandbox that runs whatever code it is sent, so that a test can give it any state."""

import ast
import os
import shlex
import textwrap

from helpers import PYTHON, commits, out

from shepherd.sandbox.checkpoint import archive, ranges

PORT = 7001
SERVER = """
import ast, ctypes, fcntl, mmap, os, resource, select, signal, socket, struct, subprocess, sys, termios, threading, time
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
_server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
def _answer(connection):
    text = b""
    while not text.endswith(b"\\0") and (more := connection.recv(1 << 16)):
        text += more
    try:
        *statements, last = ast.parse(text[:-1]).body
        if not isinstance(last, ast.Expr):
            statements, last = [*statements, last], ast.parse("None").body[0]
        exec(compile(ast.Module(statements, []), "sent", "exec"), globals())
        reply = ("value", eval(compile(ast.Expression(last.value), "sent", "eval"), globals()))
    except BaseException as error:
        reply = ("error", repr(error))
    connection.sendall(repr(reply).encode() + b"\\n")
while True:
    with _server.accept()[0] as _connection:
        _answer(_connection)
"""


def sending(code, port=PORT):
    """A command that needs only bash."""
    text = shlex.quote(textwrap.dedent(code))
    return f"exec 3<>/dev/tcp/127.0.0.1/{port} && printf '%s\\0' {text} >&3 && read -r reply <&3 && echo \"$reply\""


async def start(scope, port=PORT):
    await scope.write("live.py", SERVER)
    await out(
        scope, f"{PYTHON} -S live.py {port} & until ({sending('1', port)}) 2>/dev/null; do sleep 0.01; done"
    )


async def ask(scope, code, port=PORT):
    """The value of the code's last expression."""
    kind, value = ast.literal_eval(await out(scope, sending(code, port)))
    assert kind == "value", value
    return value


def revival(scope):
    """The latest event that brought processes back."""
    return commits(scope, "process.restart")[-1].event


def image_content(path):
    """The pages and the description in a file of the cache of images, uncompressed."""
    file = archive.File(str(path.parent), path.name)
    try:
        content, space = [repr(file.description()).encode()], memoryview(bytearray(archive.FRAME_BYTES))
        for frame in file.frames():
            content.append(bytearray(ranges.size(frame[1])))
            file.read(frame, memoryview(content[-1]), space)
        return b"".join(content)
    finally:
        os.close(file.fd)
