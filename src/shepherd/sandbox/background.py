"""Describing the processes that are alive after a command, so that a commit can start them again."""

from __future__ import annotations

import re

from msgspec.structs import replace

from shepherd.sandbox.helper.messages import Exited
from shepherd.sandbox.shell import Shell, is_own_shell
from shepherd.trace.commits import Process

_JOB_START = re.compile(r"^\[\d+\][-+ ] +\S+ +", re.M)


def _jobs(listing: str) -> dict[str, tuple[str, str]]:
    """Parse the output of `jobs -p` followed by that of `jobs`.

    Returns each job's command line and directory, by process id. The directory is empty if it is the shell's own.
    """
    pids, *entries = _JOB_START.split(listing)
    jobs = {}
    for pid, entry in zip(pids.split(), map(str.rstrip, entries), strict=False):
        if entry.endswith(" &"):
            jobs[pid] = entry[:-2], ""
        elif entry.endswith(")") and " &  (wd: " in entry:
            text, _, directory = entry[:-1].rpartition(" &  (wd: ")
            jobs[pid] = text, directory
    return jobs


class Background:
    """The background processes of one sandbox.

    A process keeps the description that it first got, since programs rewrite their arguments as they run.
    """

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._described: dict[tuple[int, int], Process | None] = {}
        self._names: dict[tuple[int, int], str] = {}
        self.running: tuple[Process, ...] = ()
        self.pids: tuple[int, ...] = ()
        """The pid of each that is `running`."""
        self.others: tuple[tuple[int, str], ...] = ()
        """The pid and name of each process that cannot be restarted."""

    def update(
        self,
        reply: Exited,
        revived: dict[int, Process],
        revived_others: dict[int, str],
        listing: str,
        cwd: str,
        env: dict[str, str | None],
    ) -> tuple[str, ...]:
        """Set `running` after a command. Returns a note on each process that cannot be restarted.

        `listing`, `cwd` and `env` are the shell's jobs, directory and variables as it ended. The processes that
        were brought back before the command are given by pid.
        """
        jobs = _jobs(listing)
        described: dict[tuple[int, int], Process | None] = {}
        # The pipes that lead to later stages of a pipeline. The job's command line starts those stages too.
        job_pipes: set[str] = set()
        notes = []
        for info in reply["processes"]:
            key, argv = info["key"], info["argv"]
            pid, _ = key
            stdin, stdout, _ = info["streams"]
            is_runnable = info["runnable"] and not is_own_shell(argv)
            is_new = key not in self._described and pid not in revived and pid not in reply["restored"]
            has_pipe = stdout.startswith("pipe:")
            feeds_another = has_pipe and any(stdout == other["streams"][0] for other in reply["processes"])
            job = jobs.get(str(pid))
            if not is_new:
                found = self._described.get(key) or revived.get(pid)
                if pid in revived_others and pid in reply["restored"]:
                    self._names[key] = revived_others[pid]
            elif stdin in job_pipes:
                found = None
            elif job and (feeds_another or not is_runnable):
                command, directory = job
                directory = self._shell.recorded_directory(directory) if directory else cwd
                # With -u, a variable that was not exported stops the job instead of reading as empty.
                found = Process(("bash", "-uc", command), directory, env)
            elif is_runnable:
                found = self._shell.recorded_process(info)
            else:
                found = None
                self._names[key] = name = "(a subshell)" if is_own_shell(argv) else argv[0][:80]
                notes.append(f"process {name} (cannot be restarted)")
            if has_pipe and (found is None or found.argv[:2] == ("bash", "-uc")):
                job_pipes.add(stdout)
            if found is not None:
                if is_new:
                    found = replace(found, user=self._shell.recorded_user(info["user"]))
                found = replace(found, ports=tuple(sorted(set(info["ports"]))))
            described[key] = found
        self._described, self.running = described, tuple(filter(None, described.values()))
        self._names = {key: name for key, name in self._names.items() if key in described}
        self.pids = tuple(pid for (pid, _), found in described.items() if found)
        self.others = tuple((pid, name) for (pid, _), name in self._names.items())
        return tuple(notes)
