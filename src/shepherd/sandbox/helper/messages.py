"""The protocol between the runtime and its helper processes.

Every message is a dictionary whose `op` names its type below. `wire` frames them. A helper imports this module only
under `TYPE_CHECKING` and writes its messages as literals, so it never pays for importing `typing`.

A helper that has just started reads one plan:

    runtime                      helper
    IdsPlan                 ->
                            <-   Ready           (unless another plan follows)
    ReaperPlan              ->                   (portable: the helper then serves as a supervisor)
    ZygotePlan              ->                   (overlay, after an IdsPlan)
                            <-   Ready
    ForkSandbox + a socket  ->                   (a new supervisor serves that socket, and if it has an outbound
                                                  network it first sends Ready, which reveals its process id)
    ForkHolder + a socket   ->                   (a fork of the zygote loads a checkpoint, sends Loaded on that
                                                  socket, and then serves ForkSandbox there)

A supervisor runs one command at a time:

    Unmount                 ->                   (optional)
                            <-   Ready
    Standby                 ->                   (optional)
    Listen                  ->                   (optional)
                            <-   Listening + a socket
    Run                     ->
                            <-   Started         (if its output is relayed; or NotResumed, which is the last)
    Input, Resize, Expire, AllowEgress, Freeze  ->   (any number, while the command runs)
                            <-   Output, Frozen  (any number)
                            <-   Exited

After `Frozen`, and after an `Exited` that lists processes, every process stays stopped until the runtime sends
`Thaw`. Meanwhile the runtime reads the files, and may send:

    Watch                   ->
    SeparateLinks           ->
                            <-   LinksSeparated
    any Edit                ->                   (only after Frozen)
    Report                  ->                   (only after Frozen)
                            <-   Reported
    Save                    ->                   (only after Frozen)
                            <-   Saving

A helper that cannot go on sends `Failed` in place of any reply, and exits. When the runtime closes its end, the helper
kills its processes and exits.
"""

from typing import Any, Literal, TypedDict

Credentials = tuple[int, int, tuple[int, ...]]
"""A user id, a group id and the supplementary groups."""
FileError = tuple[int | None, str | None, str | None]
"""The arguments of an OSError: its number, its text and the file."""
Unanswered = dict[int, tuple[int, bytes]]
"""The service's connections that are not in the middle of an answer, by the port at their other end. For each, how
many bytes it has received, and those that have had no answer."""
Changes = dict[bytes, Any]
"""The names in a directory that may have changed. Each leads to the changes within it, or to None for all of it."""

# Plans


class IdMap(TypedDict, total=False):
    """How a user namespace maps ids. It has one of the two keys. Without a map, every id keeps its number."""

    only: tuple[int, int]
    """The one user and group that exist inside."""
    commands: list[list[str]]
    """The `newuidmap` and `newgidmap` commands that map subordinate ids, each lacking only the process id."""


class IdsPlan(TypedDict):
    """Enter a user namespace with this map."""

    op: Literal["enter_ids"]
    ids: IdMap | None
    then: str
    """Python code to run in a new interpreter there, which reads the next plan. Without any, the reply is `Ready`."""


class SupervisorConfig(TypedDict):
    network: bool | Literal["host"]
    block_egress: bool
    limits: dict[str, int]
    """The fields of `Limits`."""
    shell_fds: tuple[int, int, int]
    """The runtime's `wire.SHELL_FDS`."""


class ReaperPlan(TypedDict):
    """Start the portable backend's supervisor. If it is `confined`, Landlock allows it only these paths."""

    op: Literal["start_reaper"]
    supervisor: SupervisorConfig
    confined: bool
    readable: list[str]
    writable: list[str]
    hidden: list[str]


class ZygotePlan(TypedDict):
    """Build the root filesystem that the sandboxes of one overlay backend share."""

    op: Literal["start_zygote"]
    supervisor: SupervisorConfig
    image: bool
    """Whether a branch holds the whole root, so that nothing of the host is shown."""
    ids: IdMap | None
    cache: str
    scratch: str
    """The backend's own directory, relative to `cache`."""
    real: str
    """The real project, if sandboxes show some of its paths read-only."""
    exposed: list[tuple[str, str | None]]
    """The host's paths to show. One that lies inside the branch comes with its place in the staging directory."""
    hidden: list[str]
    directories: list[str]
    links: dict[str, str]
    files: dict[str, bytes]
    binds: list[tuple[str, str, bool]]
    """For each bind mount of a branch: its source, its target, and whether it lies inside no other."""
    resolver: str
    """In an image, the file to show as /etc/resolv.conf."""
    devices: list[str]
    checkpoint_limit: int | None
    """The most bytes in one checkpoint of processes, or None if none is to be taken."""


Plan = IdsPlan | ReaperPlan | ZygotePlan


class ForkSandbox(TypedDict):
    """Have the zygote fork a supervisor for the socket that comes with the message."""

    op: Literal["fork_sandbox"]
    name: str
    """The name of the sandbox's upper directory, in `scratch`."""


class ForkHolder(TypedDict):
    """Have the zygote fork a holder for the socket that comes with the message."""

    op: Literal["fork_holder"]
    checkpoint: str


# Requests to a supervisor


class Launch(TypedDict):
    """How to start a shell, which then waits for its command."""

    shell: str
    argv: list[str]
    env: dict[str, str]
    stdin: bytes | None
    """None for a pipe that `Input` feeds."""
    terminal: tuple[int, int] | None
    """Columns and rows, if the shell is to have a terminal."""
    account: Credentials | None


class Restart(TypedDict):
    """A background process to start again before the command, unless it has been restored."""

    old_pid: int
    argv: list[str]
    env: dict[str, str]
    ports: tuple[int, ...]
    """The command waits until these accept connections."""
    account: Credentials | None


class Mount(TypedDict):
    layers: list[str]
    """Relative to the cache, topmost first."""
    project: str
    excluded_paths: list[str]
    """The paths in the project at which the real files are shown."""


class Standby(TypedDict):
    """Start a shell ahead of need. The next `Run` uses it if its `launch` is equal."""

    op: Literal["standby"]
    mount: Mount | None
    """For a sandbox that has run nothing, the files to mount first. The same goes for these."""
    launch: Launch | None


class Unmount(TypedDict):
    """Leave the upper directory behind, to become a layer."""

    op: Literal["unmount"]


class Watch(TypedDict):
    """Keep track of changes from now on, if possible, for as long as there are processes."""

    op: Literal["watch"]


class Listen(TypedDict):
    """Ask for a socket that listens on the sandbox's loopback, at `port` if that is free."""

    op: Literal["listen"]
    port: int


class Run(TypedDict):
    op: Literal["run"]
    mount: Mount | None
    """None if the files are in place already."""
    restart: list[Restart]
    changed: list[str] | None
    """In a holder's sandbox, the paths that a merge or the like has changed since the checkpoint. None if unknown."""
    launch: Launch
    command: bytes
    timeout: float | None
    relay: bool
    """Whether to send `Output` as it comes."""
    resume: bool
    """Whether to go on with the command in the checkpoint, in place of starting this one."""


class Input(TypedDict):
    op: Literal["input"]
    data: bytes
    """Empty for the end of the input."""


class Resize(TypedDict):
    op: Literal["resize"]
    columns: int
    rows: int


class Expire(TypedDict):
    """End the command as if its time were up."""

    op: Literal["expire"]


class AllowEgress(TypedDict):
    """Lift the block on outbound connections, until the next `Listen`."""

    op: Literal["allow_egress"]


class Freeze(TypedDict):
    """Stop every process of the running command. There is no reply if the command ends first."""

    op: Literal["freeze"]


class Thaw(TypedDict):
    op: Literal["thaw"]


class SeparateLinks(TypedDict):
    """Turn these hard links, which are relative to `top`, into separate files."""

    op: Literal["separate_links"]
    top: str
    paths: list[str]


class Report(TypedDict):
    op: Literal["report"]


class Save(TypedDict):
    """Take a checkpoint in the middle of the command."""

    op: Literal["save"]
    unanswered: Unanswered


# Edits of the files under frozen processes. They have no reply: `Report` asks how they went.


class Remove(TypedDict):
    op: Literal["remove"]
    path: bytes


class MakeWritable(TypedDict):
    """Let the helper change what is at the path. If nothing is, make the directory or FIFO that `mode` describes."""

    op: Literal["make_writable"]
    path: bytes
    mode: int


class Write(TypedDict):
    """Write a piece of a file. The piece at offset 0 truncates it."""

    op: Literal["write"]
    path: bytes
    offset: int
    data: bytes


class Symlink(TypedDict):
    op: Literal["symlink"]
    path: bytes
    target: bytes


class SetAttributes(TypedDict):
    op: Literal["set_attributes"]
    path: bytes
    mode: int
    mtime: int
    owner: tuple[int, int] | None
    xattrs: dict[bytes, bytes | None]
    """None for an attribute to remove."""


Edit = Remove | MakeWritable | Write | Symlink | SetAttributes


class ApplyEdits(TypedDict):
    """For the copier, which takes nothing else. With no edits, it answers `Ready`."""

    op: Literal["apply_edits"]
    edits: list[Edit]


Request = (
    Standby
    | Unmount
    | Watch
    | Listen
    | Run
    | Input
    | Resize
    | Expire
    | AllowEgress
    | Freeze
    | Thaw
    | SeparateLinks
    | Report
    | Save
    | Edit
)

# Replies


class Ready(TypedDict):
    op: Literal["ready"]


class Loaded(TypedDict):
    op: Literal["loaded"]
    problem: str
    """Why the checkpoint could not be loaded, if so. The holder then exits."""


class Listening(TypedDict):
    """The listening socket comes with the message."""

    op: Literal["listening"]


class Revived(TypedDict):
    """What became of the processes from before the command."""

    restarted: list[int]
    """The process id of each `Restart`, or 0 where the process was restored."""
    restored: list[int]
    refused: dict[int, str]
    losses: list[tuple[int, str]]
    """Of the checkpoint's top processes: those that are back, why others are not, and what those that are back lack."""
    names: dict[int, str]
    """The name of each top process that belongs to a resumed command."""
    restart_seconds: float


class Started(Revived):
    op: Literal["started"]
    past: list[bytes]
    """What a resumed command had written to each stream."""


class NotResumed(TypedDict):
    op: Literal["not_resumed"]
    reason: str


class Output(TypedDict):
    op: Literal["output"]
    stream: int
    data: bytes
    hides_input: bool
    """Whether the command's terminal is set as for a password."""


class Saving(TypedDict):
    op: Literal["saving"]
    checkpoint: str
    unkept: str
    """As in `Exited`."""


class Frozen(TypedDict):
    op: Literal["frozen"]
    mapped: list[str] | None
    """The names of the files that are mapped writable, or None if they are unknown."""
    changes: Changes | None
    """What may have changed since the last `Frozen` or `Exited`. None if anything may have."""
    running: list[str]
    """The command line of each of the command's processes that has no child."""


class LinksSeparated(TypedDict):
    op: Literal["links_separated"]
    error: FileError | None
    still_linked: list[str]
    """The paths that were left because they are open for writing."""


class Reported(TypedDict):
    op: Literal["reported"]
    error: FileError | None
    """The first failure of an edit since `Frozen`."""
    open_files: list[str]


class ProcessInfo(TypedDict):
    """A process that outlives the command, and that no other such process started."""

    key: tuple[int, int]
    """The process's id and start time."""
    user: str
    """UID:GID."""
    argv: list[str]
    runnable: bool
    """Whether `argv` still names a program."""
    cwd: str
    env: dict[str, str]
    streams: list[str]
    """What descriptors 0, 1 and 2 link to in /proc."""
    files: list[str]
    """The files that its standard output and error go to, each empty if there is none."""
    ports: list[int]


class Exited(Revived):
    op: Literal["exited"]
    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    state: bytes
    """What the shell reported about itself as it ended."""
    checkpoint: str
    """Its name, if there are `processes`. The helper takes it next, and whoever opens the file waits for that."""
    unkept: str
    """Why there is no checkpoint, if so."""
    processes: list[ProcessInfo]
    mapped: list[str] | None
    changes: Changes | None
    """These two are as in `Frozen`."""


Step = Literal[
    "new_namespace",
    "new_process",
    "mount_overlay",
    "switch_user",
    "start_shell",
    "intercept_calls",
    "other",
]
"""What a helper was doing when it failed. The runtime chooses a remedy from this and the error's number."""


class Failed(TypedDict):
    op: Literal["failed"]
    step: Step
    errno: int
    reason: str
    attempt: str
    """The call or path that failed, in words for the user."""


Reply = (
    Ready
    | Loaded
    | Listening
    | Started
    | NotResumed
    | Output
    | Frozen
    | LinksSeparated
    | Reported
    | Saving
    | Exited
    | Failed
)
Message = Plan | ForkSandbox | ForkHolder | ApplyEdits | Request | Reply
