"""The processes under a supervisor: finding, stopping, measuring and describing them."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import stat
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from shepherd.sandbox.helper.messages import ProcessInfo

HAS_PROC = os.path.isdir("/proc/self/fd")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_LISTENING = b"0A"
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_DUMP_REQUEST = 4, 20, 0x301
_DIAG_REQUEST, _DIAG_REPLY = struct.Struct("IHHII BB2xI48x"), struct.Struct("20xH62xI")


class Process:
    __slots__ = ("memory", "parent", "pid", "session", "start_time", "state", "threads")

    def __init__(
        self, pid: int, state: str, parent: int, session: int, threads: int, start_time: int, memory: int
    ) -> None:
        self.pid, self.state, self.parent, self.session = pid, state, parent, session
        self.threads, self.start_time, self.memory = threads, start_time, memory

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.start_time


def _read(path: str) -> bytes:
    """With no file object, which would cost more than the reading does."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
        finally:
            os.close(fd)
    except OSError:
        return b""


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _list(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def ids() -> set[int]:
    """Those of all the processes that can be seen."""
    if not HAS_PROC:
        return {each.pid for each in _from_ps(())}
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _from_proc(ignored: tuple[int, ...]) -> list[Process]:
    found = []
    for pid in ids().difference(ignored):
        if fields := _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split():
            parent, session, threads, start_time, pages = (int(fields[n]) for n in (1, 3, 17, 19, 21))
            found.append(
                Process(pid, fields[0].decode(), parent, session, threads, start_time, pages * _PAGE)
            )
    return found


def _from_ps(ignored: tuple[int, ...]) -> list[Process]:
    with os.popen("/bin/ps -axo pid=,state=,ppid=,rss=") as listing:
        rows = [row for row in map(str.split, listing) if int(row[0]) not in ignored]
    found = []
    for pid, state, parent, kilobytes in rows:
        try:
            found.append(
                Process(int(pid), state[0], int(parent), os.getsid(int(pid)), 1, 0, int(kilobytes) << 10)
            )
        except OSError:  # It has ended, as `ps` itself has.
            continue
    return found


def descendants(sessions: set[int], ignored: tuple[int, ...] = ()) -> list[Process]:
    """The living descendants of this process, oldest first, less the `ignored` ones, which must have no children.

    On Linux orphans stay descendants. Elsewhere they are recognised by their `sessions`, which a daemon can leave.
    """
    children: dict[int, list[Process]] = {}
    for each in (_from_proc if HAS_PROC else _from_ps)((os.getpid(), *ignored)):
        adopted = not HAS_PROC and each.parent == 1 and each.session in sessions
        children.setdefault(os.getpid() if adopted else each.parent, []).append(each)
    found = children.pop(os.getpid(), [])
    for each in found:
        found += children.pop(each.pid, ())
    return sorted(
        (each for each in found if each.state != "Z" or each.threads > 1), key=lambda p: (p.start_time, p.pid)
    )


def signal(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            continue


def kill(victims: list[Process]) -> None:
    """Kill the processes. Stopping all first keeps them from forking faster than they die."""
    for number in (_signal.SIGSTOP, _signal.SIGKILL):
        signal([each.pid for each in victims], number)


def is_stopped(process: Process) -> bool:
    """Whether none of the process's threads can write any more."""
    if process.threads == 1:
        return process.state in "Tt"
    tasks = f"/proc/{process.pid}/task"
    return all(_read(f"{tasks}/{id}/stat").rpartition(b") ")[2][:1] in b"TtZX" for id in _list(tasks))


def own_memory(process: Process) -> int:
    """A process's share of the memory that the kernel cannot drop. It is at most `memory`, and slower to read."""
    lines = [line.split() for line in _read(f"/proc/{process.pid}/smaps_rollup").splitlines()]
    shares = [int(words[1]) << 10 for words in lines if words[0] in (b"Pss_Anon:", b"Pss_Shmem:")]
    return sum(shares) if shares else process.memory


def mapped_writable(processes: list[Process]) -> list[str] | None:
    """The names of the files that can change without a system call or a new timestamp. None if unknown."""
    names: set[bytes] = set()
    for each in processes:
        if not (maps := _read(f"/proc/{each.pid}/maps")):
            return None
        lines = maps.splitlines() if b"w-s " in maps or b"wxs " in maps else ()
        rows = (line.split(None, 5) for line in lines if b"w-s " in line or b"wxs " in line)
        names.update(row[5].rpartition(b"/")[2].replace(b"\\012", b"\n") for row in rows if len(row) > 5)
    return [os.fsdecode(name) for name in names]


def writable_files(processes: list[Process]) -> list[str] | None:
    """The paths of the files that are open for writing, or mapped and shared. None if unknown."""
    paths: list[str] = []
    for each in processes:
        if not (maps := _read(f"/proc/{each.pid}/maps")):
            return None
        rows = (line.split(None, 5) for line in maps.splitlines() if b"s " in line)
        paths += (
            os.fsdecode(row[5].replace(b"\\012", b"\n")) for row in rows if row[5:] and row[1].endswith(b"s")
        )
        paths += (path for path, for_writing in _opened(each) if for_writing)
    return paths


def leaves(processes: list[Process]) -> list[str]:
    """The start of the command line of each process that is the parent of no other."""
    parents = {each.parent for each in processes}
    lines = (_read(f"/proc/{each.pid}/cmdline") for each in processes if each.pid not in parents)
    return [line[:200].replace(b"\0", b" ").decode(errors="replace").strip() for line in lines if line]


def _descriptors(process: Process) -> list[str]:
    return [_link(f"/proc/{process.pid}/fd/{fd}") for fd in _list(f"/proc/{process.pid}/fd")]


def open_files(processes: list[Process]) -> list[str]:
    return [link for each in processes for link in _descriptors(each) if link.startswith("/")]


def _opened(process: Process) -> list[tuple[str, bool]]:
    """What each descriptor links to, and whether it is open for writing."""
    found = []
    for fd in _list(f"/proc/{process.pid}/fd"):
        link = f"/proc/{process.pid}/fd/{fd}"
        try:
            found.append((os.readlink(link), bool(os.lstat(link).st_mode & stat.S_IWUSR)))
        except OSError:
            continue
    return found


def files_in_use(processes: list[Process]) -> dict[str, bool]:
    """The paths that the processes have open or mapped, and whether any can write through that."""
    uses = []
    for each in processes:
        uses += _opened(each)
        for line in _read(f"/proc/{each.pid}/maps").splitlines():
            row = line.split(None, 5)
            if len(row) > 5:
                permissions, path = row[1], row[5]
                is_shared_writable = permissions in (b"rw-s", b"rwxs", b"-w-s", b"-wxs")
                uses.append((os.fsdecode(path.replace(b"\\012", b"\n")), is_shared_writable))
    # Sorting puts the writers of a path after its readers, so that they decide its value.
    return {path: for_writing for path, for_writing in sorted(uses) if path.startswith("/")}


def _listening_by_table() -> dict[str, int]:
    rows = (
        line.split()
        for table in ("tcp", "tcp6")
        for line in _read(f"/proc/self/net/{table}").splitlines()[1:]
    )
    return {
        f"socket:[{int(row[9])}]": int(row[1].rpartition(b":")[2], 16) for row in rows if row[3] == _LISTENING
    }


def _listening_by_netlink() -> dict[str, int]:
    ports = {}
    netlink = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    try:
        for family in (_socket.AF_INET, _socket.AF_INET6):
            header = _DIAG_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_DUMP_REQUEST, 0, 0
            netlink.send(_DIAG_REQUEST.pack(*header, family, _socket.IPPROTO_TCP, 1 << int(_LISTENING, 16)))
            replies = b""
            while True:
                replies = replies or netlink.recv(1 << 16)
                size, kind, code = struct.unpack_from("IH10xi", replies)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    break
                port, inode = _DIAG_REPLY.unpack_from(replies)
                ports[f"socket:[{inode}]"], replies = _socket.ntohs(port), replies[size:]
            if code:
                raise OSError(-code, os.strerror(-code))
    finally:
        netlink.close()
    return ports


def listening() -> dict[str, int]:
    """The TCP ports that accept connections, by what a descriptor of the socket links to."""
    try:
        return _listening_by_netlink() if HAS_PROC else {}
    except (
        OSError
    ):  # /proc needs no kernel module, but walks a table of all connections, which takes milliseconds.
        return _listening_by_table()


def describe(
    processes: list[Process], known: Container[tuple[int, int]] = (), ports: dict[str, int] | None = None
) -> list[ProcessInfo]:
    """Describe each process that none of the others started, with all that it takes to start it again.

    Of one that is `known` to the runtime, only the descriptors are looked at. `ports` is kept by the caller, to
    remember what `listening` gave: a socket never changes its port, so only other sockets need asking about.
    """
    tops: dict[int, ProcessInfo] = {}
    links = {each.pid: _descriptors(each) for each in processes}
    ports = {} if ports is None else ports
    if any(link.startswith("socket:") and link not in ports for held in links.values() for link in held):
        ports.clear()
        ports.update(listening())
    by_pid = {each.pid: each for each in processes}
    for each in processes:
        top = each
        while top.parent in by_pid:
            top = by_pid[top.parent]
        if top.pid not in tops:
            tops[top.pid] = _outline(top) if top.key in known else _describe_one(top)
        tops[top.pid]["ports"] += [ports[link] for link in links[each.pid] if link in ports]
    return list(tops.values())


def _outline(process: Process) -> ProcessInfo:
    return {
        "user": "",
        "key": process.key,
        "argv": [""],
        "runnable": False,
        "cwd": "",
        "env": {},
        "streams": [_link(f"/proc/{process.pid}/fd/{fd}") for fd in range(3)],
        "files": [],
        "ports": [],
    }


def _describe_one(process: Process) -> ProcessInfo:
    here = f"/proc/{process.pid}"
    argv = os.fsdecode(_read(f"{here}/cmdline")).removesuffix("\0").split("\0")
    pairs = (each.partition("=") for each in os.fsdecode(_read(f"{here}/environ")).split("\0"))
    env = {name: value for name, equals, value in pairs if equals}
    # A program may have changed directory since it started. Its relative arguments say where that was.
    places = [_link(f"{here}/cwd"), env.get("PWD", "/")]
    cwd = max(
        places, key=lambda place: (sum(os.path.lexists(f"{place}/{word}") for word in argv), place != "/")
    )
    path = [""] if "/" in argv[0] else env.get("PATH", os.defpath).split(":")
    programs = (os.path.join(cwd, directory, argv[0]) for directory in path)
    info = _outline(process)
    status = [line.split() for line in _read(f"{here}/status").splitlines()]
    return {
        **info,
        "user": b":".join(words[2] for words in status if words[:1] in ([b"Uid:"], [b"Gid:"])).decode(),
        "argv": argv,
        "runnable": any(os.path.isfile(program) for program in programs),
        "cwd": cwd,
        "env": env,
        "files": [path if os.path.isfile(path) else "" for path in info["streams"][1:]],
    }
