"""From the processes that are alive after a command to what a commit says of them, and back."""

from __future__ import annotations

import re

from msgspec.structs import replace

from shepherd.sandbox.helper.messages import Exited
from shepherd.sandbox.shell import Shell, is_own_shell
from shepherd.trace.commits import Process

_JOB_START = re.compile(r"^\[\d+\][-+ ] +\S+ +", re.M)


def _jobs(listing: str) -> dict[str, tuple[str, str]]:
    """From the output of `jobs -p` and then `jobs`: by process id, the text, and the directory if it is another."""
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
    """A process keeps the description that it first got: programs rewrite their arguments as they run."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._known: dict[tuple[int, int], Process | None] = {}
        self.running: tuple[Process, ...] = ()

    def update(
        self,
        reply: Exited,
        restarted: tuple[Process, ...],
        listing: str,
        cwd: str,
        env: dict[str, str | None],
    ) -> tuple[str, ...]:
        """`listing`, `cwd` and `env` are the shell's as it ended. Gives notes on what could not be described."""
        again = dict(zip(reply["restarted"], restarted, strict=True))
        jobs = _jobs(listing)
        known: dict[tuple[int, int], Process | None] = {}
        fed: set[str] = set()  # The pipes that lead to later parts of a job, which its text starts too.
        notes = []
        for info in reply["processes"]:
            key, argv, (source, sink, _) = info["key"], info["argv"], info["streams"]
            whole = info["runnable"] and not is_own_shell(argv)
            job = jobs.get(str(key[0]))
            if key in self._known or key[0] in again:
                found = self._known.get(key) or again.get(key[0])
            elif source in fed:
                found = None
            elif job and (
                not whole
                or any(sink == other["streams"][0] for other in reply["processes"] if "pipe:" in sink)
            ):
                # With -u, a variable that was not exported stops the job instead of reading as empty.
                found = Process(
                    ("bash", "-uc", job[0]), self._shell.recorded_directory(job[1]) if job[1] else cwd, env
                )
            elif whole:
                found = self._shell.recorded_process(info)
            else:
                found = None
                notes.append(
                    f"process {'(a subshell)' if is_own_shell(argv) else argv[0][:80]} (cannot be restarted)"
                )
            if sink.startswith("pipe:") and (found is None or found.argv[:2] == ("bash", "-uc")):
                fed.add(sink)
            if found and key not in self._known and key[0] not in again:
                found = replace(found, user=self._shell.recorded_user(info["user"]))
            known[key] = found and replace(found, ports=tuple(sorted(set(info["ports"]))))
        self._known, self.running = known, tuple(filter(None, known.values()))
        return tuple(notes)
