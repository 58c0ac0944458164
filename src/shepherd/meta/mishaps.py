"""Finding the failures of a provider, of Shepherd or of the machine that a run went on after. They are never scores."""

from __future__ import annotations

import re
from collections.abc import Iterable

import shepherd as sp

NOT_ITS_FAULT = (sp.SandboxUnavailable, sp.StorageError, sp.StoreCorrupt)
"""Failures of the sandbox or the store. They say nothing about the agent."""

_FULL_DISK = re.compile(r"^.*(?:No space left on device|Disk quota exceeded).*$", re.M)
_KILLED = re.compile(r"^.*: line \d+: +\d+ (?:Killed|Terminated)\b.*$|^Killed$", re.M)
_KILLED_STATUSES = (128 + 9, 128 + 15)
_NO_NETWORK = re.compile(
    r"^.*(?:Could not resolve (?:host|proxy)|Temporary failure (?:in name resolution|resolving)"
    r"|Network is unreachable|unable to resolve host address|getaddrinfo EAI_AGAIN).*$",
    re.M | re.I,
)


class Unscorable(sp.ShepherdError):
    """A run has no score, which is not a zero."""


class CutShort(Unscorable):
    """A verifier was killed or met a full disk. However often that happens, it says nothing about the run."""


def _is_of(failure: sp.events.Failure, kind: type[Exception]) -> bool:
    return f"{kind.__module__}:{kind.__name__}" in failure.types


def _mishap(outcome: sp.events.Outcome) -> str:
    if failure := outcome.error:
        interrupted = isinstance(outcome, sp.events.Aborted) or _is_of(failure, sp.ModelError)
        is_own_doing = _is_of(failure, sp.LimitExceeded) or failure.attributes.get("is_rejection")
        return str(failure) if interrupted and not is_own_doing else ""
    if isinstance(outcome, sp.events.ShellOutcome) and outcome.exit_code:
        return _line(_FULL_DISK, outcome.stderr)
    return ""


def _line(pattern: re.Pattern[str], text: str) -> str:
    return found[0].strip()[:300] if (found := pattern.search(text)) else ""


def mishap_in(log: Iterable[sp.Commit]) -> str:
    """The first such failure, or nothing. One does not count if the same thing was tried again, and worked."""
    asked: dict[str, sp.events.Event] = {}
    failed: dict[str, str] = {}
    for event in (commit.event for commit in log):
        if isinstance(event, sp.events.Intent):
            asked[event.at] = event.replace(at="")
        elif isinstance(event, sp.events.Outcome) and event.at in asked:
            if cause := _mishap(event):
                failed = {at: each for at, each in failed.items() if not at.startswith(f"{event.at}.")}
                failed[event.at] = cause
            elif failed and not event.error:
                failed = {at: each for at, each in failed.items() if asked[at] != asked[event.at]}
                at = event.at
                while (
                    at := getattr(asked[at], "after", "")
                ) in failed:  # As a wrapped agent's retry is recorded.
                    del failed[at]
    return next(iter(failed.values()), "")


def why_cut_short(done: sp.events.ShellOutcome) -> str:
    """Why a check that failed did not really run, if it was killed or met a full disk."""
    output = f"{done.stdout}\n{done.stderr}"
    if done.exit_code in _KILLED_STATUSES and not done.timed_out:
        return f"it was killed (status {done.exit_code})"
    return _line(_KILLED, output) or _line(_FULL_DISK, output)


def why_offline(done: sp.events.ShellOutcome, log: Iterable[sp.Commit]) -> str:
    """The connection to the outside that a command tried and did not get, if there was one. `log` has its commits."""
    hosts = [commit.event.host for commit in log if isinstance(commit.event, sp.events.Refused)]
    return (
        f"{hosts[0]} is not an allowed host" if hosts else _line(_NO_NETWORK, f"{done.stdout}\n{done.stderr}")
    )
