"""export and import: a branch as a file."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import structs

from shepherd.cli import flags
from shepherd.cli.printers import Reporter
from shepherd.cli.project import open_store
from shepherd.cli.terminal import ID_DIGITS, is_terminal, say, say_bytes, say_json, warn
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.presentation.overview import commit_data
from shepherd.trace import codec, stops
from shepherd.trace.commits import Commit
from shepherd.trace.events import images_of
from shepherd.trace.exchange import bundle
from shepherd.trace.exchange.unbundle import unbundle
from shepherd.trace.messages import ImageContent
from shepherd.trace.store import Store

FORMATS = ("bundle", "patch", "git", "atif", "jsonl", "otel", "html")


@contextmanager
def _output(path: str | None) -> Iterator[BinaryIO]:
    """Open where the export goes. A regular file gets its name only once it is complete."""
    if path in (None, "-"):
        yield sys.stdout.buffer
    elif path and os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        with open(path, "wb") as file:
            yield file
    elif os.path.isdir(path or ".") or not os.path.isdir(os.path.dirname(path or "") or "."):
        raise ShepherdError(f"Cannot write to {path}.", hint="Name a file in a directory that exists.")
    else:
        partial = f"{path}.{os.getpid()}.partial"
        try:
            with open(partial, "wb") as file:
                yield file
            os.replace(partial, str(path))
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)


def _image_saver(output: str | None) -> Callable[[ImageContent], str] | None:
    """If the export goes to a file: a function that saves an image in a folder beside it, and gives the path."""
    if output is None or output == "-" or (os.path.exists(output) and not os.path.isfile(output)):
        return None

    def save(image: ImageContent) -> str:
        path = Path(f"{output}.images", f"{image.blob}.{image.media_type.removeprefix('image/')}")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(image.data)
        return f"{path.parent.name}/{path.name}"

    return save


def _base(args: Namespace, store: Store, log: list[Commit]) -> Commit:
    return store.commit(args.base[0]) if args.base else log[0]


def _text(args: Namespace, store: Store) -> bytes:
    if args.format == "html":
        from shepherd.viewer.export import html

        page, suspicions = html(store, args.ref)
        for suspicion in suspicions:
            warn(f"warning: The page seems to hold a secret: {suspicion}. Look before you share it.")
        return page
    log = store.log(args.ref)
    if args.format == "patch":
        return os.fsencode(log[-1].diff(_base(args, store, log)).patch(binary=True))
    if args.format == "jsonl":
        if save := _image_saver(args.output):
            for image in {image for commit in log for image in images_of(commit.event)}:
                save(image)
        return b"".join(codec.encode(commit_data(commit)) + b"\n" for commit in log)
    from shepherd.bridges.exports import atif, otel

    if args.format == "otel":
        sent = [commit for base in args.base for commit in store.log(base)]
        found = stops.latest_by_commit(store.graph)
        bodies = otel.requests(log, args.ref, found, sent=sent, content=not args.no_content)
        return b"".join(body + b"\n" for body in bodies)
    data = atif.trajectory(log, args.ref, _image_saver(args.output) or (lambda image: image.data_url))
    return codec.encode(codec.encodable(data)) + b"\n"


def declare_export(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    parser.add_argument(
        "--format",
        metavar="F",
        choices=FORMATS,
        default="bundle",
        help=f"{', '.join(FORMATS)} (default: bundle, for `shepherd import`)",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="default: standard output; for git, a new directory"
    )
    parser.add_argument(
        "--base",
        metavar="REF",
        action="append",
        default=[],
        help="for bundle, otel, patch and git: what the receiver has already",
    )
    parser.add_argument("--no-content", action="store_true", help="for otel: leave out messages and outputs")
    parser.set_defaults(run=export)
    parser.epilog = "Example: shepherd export fix --format html -o fix.html"


def export(args: Namespace) -> None:
    most_bases = 1 if args.format in ("patch", "git") else 0
    if args.format not in ("bundle", "otel") and len(args.base) > most_bases:
        raise InvalidValue(
            "bundle and otel take several of --base, patch and git take one, and the others none."
        )
    if args.no_content and args.format != "otel":
        raise InvalidValue("--no-content is for the format otel.", hint="Leave it out.")
    to_terminal = args.output in (None, "-") and is_terminal()
    with open_store() as store:
        if args.format == "git":
            from shepherd.bridges.exports.git import write_repository

            if args.output in (None, "-"):
                raise InvalidValue("A Git repository is a directory.", hint="Name a new one with -o DIR.")
            log = store.log(args.ref)
            count = write_repository(store, log, _base(args, store, log), args.output)
            warn(f"Wrote {count:,} commits to {args.output}, without the ignored files.")
        elif args.format == "bundle":
            if to_terminal:
                raise ShepherdError("A bundle is not text.", hint="Give -o FILE, or redirect the output.")
            with _output(args.output) as file:
                count = bundle.export(store, args.ref, args.base, file)
            warn(f"Exported {count:,} commits. They hold every recorded file and output, ignored files too.")
        elif to_terminal:
            say_bytes(_text(args, store))
        else:
            with _output(args.output) as file:
                file.write(_text(args, store))


def declare_import(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the bundle, or - for standard input")
    parser.add_argument("--name", metavar="BRANCH", help="default: the name that it had")
    flags.add_json(parser)
    parser.set_defaults(run=import_)
    parser.epilog = "Example: shepherd import fix.bundle --name theirs"


def import_(args: Namespace) -> None:
    source = nullcontext(sys.stdin.buffer) if args.file == "-" else open(args.file, "rb")  # noqa: SIM115
    with source as file, open_store(create=True) as store, closing(Reporter()) as reporter:
        imported = unbundle(store, file, args.name, reporter.progress)
    if args.json:
        say_json(structs.asdict(imported))
    else:
        say(f"Imported {imported.commits:,} new commits. {imported.name} is at {imported.head[:ID_DIGITS]}.")
