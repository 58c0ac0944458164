"""The `shepherd` command: parse, hand over to the command's module, and turn errors into messages."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from contextlib import AbstractContextManager, nullcontext

from shepherd.cli.arguments import command_in, parse

INTERRUPTED, BROKEN_PIPE = 130, 141


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        # Garbage collection among the SDKs' thousands of classes would double the time to import and exit.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    try:
        with _head_start(command_in(argv)):
            args = parse(argv)
            if args.directory:
                from shepherd.trace.directory import aliases

                aliases.note(args.directory)
                os.chdir(args.directory)
            status = args.run(args)
        sys.stdout.flush()
        return int(status or 0)
    except KeyboardInterrupt as interrupt:
        _print_error("Interrupted.", interrupt)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except Exception as error:
        if os.environ.get("SHEPHERD_DEBUG"):
            raise
        _print_error(f"error: {_explain(error)}", error)
        status = getattr(error, "exit_code", 1)  # A wrapped agent that failed has its exit code passed on.
        return status if isinstance(status, int) and 0 < status < 256 else 1


def _head_start(command: str | None) -> AbstractContextManager[None]:
    """A command that needs a sandbox has it start while its own modules are imported."""
    if command not in ("exec", "shell", "new", "run", "resume"):
        return nullcontext()
    from shepherd.sandbox.interpreter import ZygoteAhead

    return ZygoteAhead()


def _print_error(message: str, error: BaseException) -> None:
    from shepherd.cli.terminal import warn

    warn("\n".join([message, *getattr(error, "__notes__", ())]))


def _explain(error: BaseException) -> str:
    from traceback import extract_tb

    from shepherd.errors import ShepherdError
    from shepherd.trace.causes import remedy

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ShepherdError):
        return str(error)
    libraries = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(os.__file__), sys.prefix, "<")
    user_frames = [
        frame for frame in extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)
    ]
    if isinstance(error, OSError) and error.strerror and not user_frames:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        return f"{cause}. {remedy(error, '')}".rstrip()
    if isinstance(error, RuntimeError | MemoryError) and (advice := remedy(error, "")):
        return f"{str(error) or 'Out of memory'}. {advice}"
    place = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
    return f"{type(error).__name__}: {error}{place}. Set SHEPHERD_DEBUG=1 to see where it came from."
