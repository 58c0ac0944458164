"""A fork server for the command, for `pytest --preload`.

Importing takes most of a short command's time, and over two seconds with a provider's SDK. The server imports once,
and each command is a fork of it that has its own directory, variables and streams. What this cannot show, such as a
missing import, shows in a run without the option.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

LIBRARIES = (
    "aiohttp.web",
    "anthropic",
    "genai_prices.data",
    "jsonschema",
    "mcp",
    "openai",
    "pydantic",
    "pygit2",
)
PACKAGES = ("cli", "meta", "models.dialects", "runtime", "sandbox.overlay", "sandbox.portable", "trace")
READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_")


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


def _read_all(fd):
    with open(fd, errors="surrogateescape") as stream:
        return stream.read()


class Server:
    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)
        self._started_with, self._lock = _read_at_start(os.environ), threading.Lock()

    def run(self, directory, args, env):
        """As `subprocess.run`, or None if a fork cannot stand for this command."""
        if _read_at_start(env) != self._started_with or not self._lock.acquire(blocking=False):
            return None
        try:
            os.umask(umask := os.umask(0o022))
            (out, err), ends = zip(os.pipe(), os.pipe(), strict=True)
            socket.send_fds(
                self._socket, [json.dumps([os.path.abspath(directory), args, env, umask]).encode()], ends
            )
            for fd in ends:
                os.close(fd)
            with ThreadPoolExecutor(1) as pool:
                stderr, stdout = pool.submit(_read_all, err), _read_all(out)
            return subprocess.CompletedProcess(args, int(self._socket.recv(16)), stdout, stderr.result())
        finally:
            self._lock.release()

    def close(self):
        self._socket.close()
        self._process.wait()


def _preload():
    for name in LIBRARIES:
        importlib.import_module(name)
    for package in (importlib.import_module(f"shepherd.{name}") for name in PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()


def _become(request, ends):
    directory, args, env, umask = json.loads(request)
    for number, fd in enumerate((os.open(os.devnull, os.O_RDWR), *ends)):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, closefd=False)
    os.chdir(directory)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = args
    sys.path.insert(0, os.getcwd())
    try:
        runpy.run_module("shepherd", run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        if isinstance(exit.code, int) and threading.active_count() == 1:
            _exit_at_once(exit.code)
        raise


def _exit_at_once(status):
    """Python would take every preloaded module apart, and so copy each page that the fork shares with the server."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _serve():
    _preload()
    with socket.socket(fileno=os.dup(0)) as control:
        while True:
            request, ends, _, _ = socket.recv_fds(control, 1 << 20, 2)
            if not request:
                return
            if (child := os.fork()) == 0:
                break
            for fd in ends:
                os.close(fd)
            control.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    _become(request, ends)


if __name__ == "__main__":
    _serve()
