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
        self.running: tuple[Process, ...] = ()

    def update(
        self,
        reply: Exited,
        restarted: tuple[Process, ...],
        listing: str,
        cwd: str,
        env: dict[str, str | None],
    ) -> tuple[str, ...]:
        """Set `running` after a command. Returns a note on each process that cannot be restarted.

        `listing`, `cwd` and `env` are the shell's jobs, directory and variables as it ended.
        """
        restarted_by_pid = dict(zip(reply["restarted"], restarted, strict=True))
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
            is_new = key not in self._described and pid not in restarted_by_pid
            has_pipe = stdout.startswith("pipe:")
            feeds_another = has_pipe and any(stdout == other["streams"][0] for other in reply["processes"])
            job = jobs.get(str(pid))
            if not is_new:
                found = self._described.get(key) or restarted_by_pid.get(pid)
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
                name = "(a subshell)" if is_own_shell(argv) else argv[0][:80]
                notes.append(f"process {name} (cannot be restarted)")
            if has_pipe and (found is None or found.argv[:2] == ("bash", "-uc")):
                job_pipes.add(stdout)
            if found is not None:
                if is_new:
                    found = replace(found, user=self._shell.recorded_user(info["user"]))
                found = replace(found, ports=tuple(sorted(set(info["ports"]))))
            described[key] = found
        self._described, self.running = described, tuple(filter(None, described.values()))
        return tuple(notes)
