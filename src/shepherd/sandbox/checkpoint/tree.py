"""The tree of processes, with its pids, sessions, groups and zombies.

A session or group can be neither joined from outside nor given an id. So each is made by a process that has its id:
its leader, or a stand-in if the leader has ended, as the shell of a command that started a server has.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from shepherd.sandbox.checkpoint import abi, procfs, signals
from shepherd.sandbox.checkpoint.abi import CLONE, PR, SYS, words
from shepherd.sandbox.checkpoint.procfs import STAT
from shepherd.sandbox.checkpoint.refusal import Blame, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from shepherd.sandbox.checkpoint.records import Member
    from shepherd.sandbox.checkpoint.tracee import Call, Tracee

INIT = 1


def member(pid: int) -> Member:
    stat = procfs.stat(pid)
    return {
        "pid": pid,
        "name": stat[STAT.NAME],
        "parent": int(stat[STAT.PARENT]),
        "group": int(stat[STAT.GROUP]),
        "session": int(stat[STAT.SESSION]),
        "exit_signal": int(stat[STAT.EXIT_SIGNAL]),
        "terminal": int(stat[STAT.TERMINAL]),
        "foreground": int(stat[STAT.FOREGROUND]),
        "status": int(stat[STAT.EXIT_CODE]) if stat[STAT.STATE] == "Z" else None,
    }


def in_order(members: list[Member]) -> tuple[list[Member], dict[str, int]]:
    """Parents before their children, and the top process of each."""
    children: dict[int, list[Member]] = {}
    for each in members:
        children.setdefault(each["parent"], []).append(each)
    ordered = list(children.get(INIT, []))
    tops = {str(each["pid"]): each["pid"] for each in ordered}
    for each in ordered:
        for child in children.get(each["pid"], []):
            tops[str(child["pid"])] = tops[str(each["pid"])]
            ordered.append(child)
    return ordered, tops


class Builder:
    """Clones a tree from `stem`, a held process. All of them share the helper's descriptors at first."""

    def __init__(
        self,
        stem: Tracee,
        members: list[Member],
        free_pids: Iterator[int],
        take_terminal: Callable[[Member], list[Call]],
    ) -> None:
        self.made: dict[int, Tracee] = {}
        self._stem, self._members, self._free_pids = stem, members, free_pids
        self._take_terminal = take_terminal
        self._stand_ins: list[tuple[Tracee, Tracee]] = []
        """Each with its parent."""
        self._sessions: dict[int, Tracee] = {}
        """For each session, a process in it."""

    def build(self) -> None:
        waiting = [each for each in self._members if each["parent"] == INIT]
        pids = {each["pid"] for each in self._members}
        while waiting:
            for top in waiting:
                session = top["session"]
                if session == top["pid"] or session in self._sessions or session not in pids:
                    break
            else:
                raise Refusal("its sessions cannot be built again")
            waiting.remove(top)
            with Blame(top["pid"]):
                self._grow(self._parent_for(top), top)
        self._form_groups()
        for parent, stand_in in reversed(self._stand_ins):  # Their children pass to process 1.
            stand_in.exit(SYS.exit_group, 0)
            parent.run([(SYS.wait4, stand_in.tid, 0, abi.WAIT_ALL, 0)])
        for each in self._members:
            if each["status"] is not None:
                self._end(self.made.pop(each["pid"]), each["status"])
        self._stem.exit(SYS.exit_group, 0)

    def _stand_in(self, parent: Tracee, pid: int) -> Tracee:
        made = parent.clone(CLONE.VM | CLONE.FILES, pid)
        self._stand_ins.append((parent, made))
        return made

    def _parent_for(self, top: Member) -> Tracee:
        session = top["session"]
        if session == top["pid"]:
            return self._stem
        if session not in self._sessions:
            self._sessions[session] = self._stand_in(self._stem, session)
            self._sessions[session].run([(SYS.setsid,)])
        if session in self.made:
            return self._stand_in(self.made[session], next(self._free_pids))
        return self._sessions[session]

    def _grow(self, parent: Tracee, member: Member) -> None:
        pid, session = member["pid"], member["session"]
        self.made[pid] = made = parent.clone(CLONE.FILES, pid, member["exit_signal"])
        children = [each for each in self._members if each["parent"] == pid]
        if session == pid:
            made.run([(SYS.setsid,), *self._take_terminal(member)])
            self._sessions[pid] = made
        for child in children:
            if child["session"] not in (session, child["pid"]):
                raise Refusal("one of its children is in a session that it has left")
            self._grow(made, child)

    def _form_groups(self) -> None:
        apart = [each for each in self._members if each["group"] != each["session"]]
        for group, member in {each["group"]: each for each in apart}.items():
            with Blame(member["pid"]):
                leader = self.made.get(group) or self._stand_in(self.made[member["pid"]], group)
                leader.run([(SYS.setpgid, 0, 0)])
        groups = {each["group"] for each in apart}
        for each in self._members:
            if each["group"] != each["pid"] and (each["group"] in groups or each["pid"] in groups):
                with Blame(each["pid"]):
                    self.made[each["pid"]].run([(SYS.setpgid, 0, each["group"])])

    def _end(self, zombie: Tracee, status: int) -> None:
        if not os.WIFSIGNALED(status):
            zombie.exit(SYS.exit_group, os.WEXITSTATUS(status))
        elif (number := os.WTERMSIG(status)) == _signal.SIGKILL:
            os.kill(zombie.tid, number)
            os.waitpid(zombie.tid, abi.WAIT_ALL)
        else:
            default = signals.action_call(number, signals.DEFAULT_ACTION)
            zombie.run([(SYS.prctl, PR.SET_DUMPABLE, 0), default, (SYS.kill, zombie.tid, number)])
            zombie.exit(SYS.exit_group, 0, words(~(1 << number - 1)))
