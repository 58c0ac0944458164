"""What a checkpoint says of its processes, as JSON. Bytes are in hexadecimal. Import this only for type checking."""

from typing import Any, TypedDict

Record = dict[str, Any]
"""The state of one kernel object. Only the module that saves it knows its keys."""
Ranges = list[list[int]]
"""Sorted pairs of a start and an end, which do not touch."""


class Mapping(TypedDict):
    start: int
    end: int
    protection: int
    is_shared: bool
    offset: int
    path: str
    """A file, a name in brackets such as [vdso], or empty for anonymous memory."""
    blob: str
    """The key of the shared memory that it shows, if any."""
    flags: list[str]
    """The VmFlags of /proc/PID/smaps."""
    protection_key: int
    pages: Ranges
    """The addresses whose content is the process's own, and not a file's or zeros."""
    guards: Ranges


class Blob(TypedDict):
    """Content that no commit holds: shared memory, a file in /dev/shm, or a deleted file that is still open."""

    size: int
    pages: Ranges
    digest: int
    place: Record


class Member(TypedDict):
    """A process's place in the tree."""

    pid: int
    name: str
    parent: int
    group: int
    session: int
    exit_signal: int
    terminal: int
    foreground: int
    status: int | None
    """For a zombie, its wait status."""


class Process(TypedDict):
    threads: list[Record]
    mappings: list[Mapping]
    files: dict[str, list[int]]
    """The size and time of each mapped file."""
    attributes: Record
    actions: list[str]
    pending: list[str]
    timers: Record


class Descriptor(TypedDict):
    fd: int
    file: int
    """An index into the checkpoint's `files`."""
    closes_on_exec: bool
    locks: list[list[Any]]


class Command(TypedDict):
    """The command that was under way."""

    pid: int
    ends: dict[str, int]
    """By name, the helper's ends of its pipes or terminal, as indices into the checkpoint's `files`."""
    state: Record
    """What else the helper needs in order to go on with it."""


class Checkpoint(TypedDict):
    host: str
    clocks: list[int]
    last_pid: int
    tree: list[Member]
    """Parents come before their children."""
    tops: dict[str, int]
    """By pid, the process under process 1 that each descends from."""
    joined: list[list[int]]
    """The sets of top processes that share a pipe, and so are kept together or not at all."""
    refused: dict[str, str]
    """By top process, why it is not kept."""
    processes: dict[str, Process]
    descriptors: dict[str, list[Descriptor]]
    files: list[Record]
    blobs: dict[str, Blob]
    command: Command | None
