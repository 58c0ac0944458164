"""Measures Shepherd and its baselines side by side, and prints a Markdown table. Exits with 1 on a missed target."""

import asyncio
import os
import platform
import signal
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import agents
import forks
import growth
import images
import processes
import project
import store
import supervising
import viewing
import wrapping
from common import Table

from shepherd.trace.directory.checkout import remove_tree

GROUPS = {
    "project": project.everyday,
    "growth": growth.growing,
    "forks": forks.against_docker,
    "overhead": forks.overhead,
    "background": forks.background,
    "processes": processes.forking,
    "footprint": forks.footprint,
    "recording": store.recording,
    "starting": store.starting,
    "resuming": store.resuming,
    "importing": store.importing,
    "merging": store.merging,
    "scaling": forks.scaling,
    "supervising": supervising.ten_workers,
    "wrapping": wrapping.overhead,
    "agents": agents.forking,
    "viewing": viewing.opening,
    "images": images.sizes,
}


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"default: all of {', '.join(GROUPS)}")
    parser.add_argument("--image", help="a local Docker image with bash; without it, Docker is not measured")
    parser.add_argument(
        "--sizes", nargs="+", default=[], metavar="IMAGE", help="local Docker images to fork whole"
    )
    parser.add_argument("--peer", type=lambda path: Path(path).absolute(), help="a venv that has shepherd-ai")
    parser.add_argument(
        "--project", help="a real Git repository, for the group `project` and for the agents to work in"
    )
    parser.add_argument("--samples", type=int, default=60)
    parser.add_argument("--directory", help="where to work, on the filesystem to be measured")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(unknown)}")
    # Servers are stopped with Ctrl-C, which they would ignore if this were a shell's background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print(
        f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}, uid {os.getuid()}\n"
    )
    table, scratch = Table(), Path(tempfile.mkdtemp(prefix="shepherd-benchmark-", dir=args.directory))
    os.environ["XDG_DATA_HOME"] = str(
        scratch / "data"
    )  # The stores are on the disk under test, and go with it.
    try:
        for name in args.groups or GROUPS:
            (scratch / name).mkdir()
            asyncio.run(GROUPS[name](table, scratch / name, args))
    finally:
        remove_tree(str(scratch))  # Only now: deleting many files slows a filesystem for a while.
    return int(bool(table.missed))


if __name__ == "__main__":
    sys.exit(main())
