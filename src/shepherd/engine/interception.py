"""Interceptors: handlers that see each intent before it happens, and may deny, rewrite or answer it."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import msgspec

from shepherd.engine import failures
from shepherd.errors import InvalidValue
from shepherd.models.scripted import as_reply
from shepherd.trace import codec, events
from shepherd.trace.events import Decision, Intent, Intercepted, Outcome
from shepherd.workspace.branch import LiveBranch
from shepherd.workspace.policy import UNTRUSTED, Interceptor


@dataclass(frozen=True)
class Deny:
    """The effect does not happen. A body gets `Denied`; the agent loop shows the model the reason."""

    reason: str = "denied"


@dataclass(frozen=True)
class Rewrite:
    """This happens instead: an intent of the same kind, as from `intent.replace(command=...)`.

    A `note` tells the agent, in its next model call.
    """

    intent: Intent
    note: str = ""


@dataclass(frozen=True)
class Answer:
    """The effect does not happen, and this is its outcome.

    It is an outcome of the right kind, or a plain value: a command's output, a file's content, a tool's
    result, or a model's reply as a ScriptedModel would give it.
    """

    outcome: Any


Verdict = Deny | Rewrite | Answer | None
Handler = Callable[[Any], Awaitable[Verdict] | Verdict]


handling: ContextVar[tuple[tuple[Interceptor, LiveBranch], ...]] = ContextVar("handling", default=())
"""The handlers that the running code is inside, each with the branch on which its own effects happen."""


class Approval:
    """A handler that holds each irreversible tool until `ask(intent)` is true. See `approval`."""

    __name__ = "approval"

    def __init__(self, ask: Callable[[events.ToolIntent], Awaitable[bool] | bool]) -> None:
        self._ask = ask

    async def __call__(self, intent: Intent) -> Verdict:
        if not isinstance(intent, events.ToolIntent) or intent.tier != "irreversible":
            return None
        return None if await maybe_await(self._ask(intent)) else Deny(f"{intent.name} was not approved.")


def approval(ask: Callable[[events.ToolIntent], Awaitable[bool] | bool]) -> Handler:
    """The policy that holds every irreversible tool until `ask(intent)`, plain or async, is true."""
    return Approval(ask)


async def maybe_await(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def consult(branch: LiveBranch, intent: Intent, index: int) -> tuple[Intercepted | None, bool]:
    """What the handlers did, or None if all let it pass; and whether one of those was an approval."""
    decisions: list[Decision] = []
    inside, approved = handling.get(), False
    for each in sorted(branch.policy.interceptors, key=lambda each: not each.name.startswith(UNTRUSTED)):
        if not each.active or any(each is outer for outer, _ in inside):
            continue  # A handler is not asked about its own effects.
        token = handling.set((*inside, (each, each.owner if isinstance(each.owner, LiveBranch) else branch)))
        try:
            decision = _decision(each.name, await maybe_await(each.handler(intent)), intent, branch, index)
        except Exception as error:
            raise failures.interrupting(error) from error.__cause__
        finally:
            handling.reset(token)
        if decision is None:
            approved |= isinstance(each.handler, Approval)
            continue
        decisions.append(decision)
        if not isinstance(decision.event, Intent):
            break
        intent = decision.event
    return (Intercepted(tuple(decisions), at=intent.at) if decisions else None), approved


def _decision(by: str, verdict: object, intent: Intent, branch: LiveBranch, index: int) -> Decision | None:
    if verdict is None:
        return None
    if isinstance(verdict, Deny):
        return Decision(by, "deny", str(verdict.reason))
    if not isinstance(verdict, Rewrite | Answer):
        raise InvalidValue(
            f"The interceptor {by} returned {verdict!r}.", hint="Return None, Deny, Rewrite or Answer."
        )
    if isinstance(intent, events.ScopeIntent):
        raise InvalidValue(
            f"The interceptor {by} may hold or deny an operation on a scope, but not change it."
        )
    if isinstance(verdict, Answer):
        outcome = _outcome(verdict.outcome, intent, branch, index)
        return Decision(by, "answer", event=_checked(by, outcome, intent.outcome, branch))
    rewritten = _checked(by, verdict.intent, type(intent), branch).replace(at=intent.at)
    if any(
        getattr(rewritten, name, None) != getattr(intent, name, None) for name in ("name", "tier", "after")
    ):
        raise InvalidValue(
            f"The interceptor {by} changed which tool or conversation is meant.", hint="Deny it instead."
        )
    return Decision(by, "rewrite", str(verdict.note), rewritten)


def _checked(by: str, event: Any, kind: type[events.Event], branch: LiveBranch) -> Any:
    """The event as it will be read back, which also checks the types of its fields."""
    if not isinstance(event, kind):
        raise InvalidValue(f"The interceptor {by} gave {event!r:.80}. It must be a {kind.__name__}.")
    try:
        checked = codec.Decoder[Any](kind)(codec.encode(event))
    except (TypeError, msgspec.ValidationError) as error:
        raise InvalidValue(f"The interceptor {by} gave an invalid {kind.__name__}: {error}.") from None
    branch.store.graph.store_images(event)
    return checked


def _outcome(value: Any, intent: Intent, branch: LiveBranch, index: int) -> object:
    if isinstance(value, Outcome):
        return value
    if isinstance(intent, events.ToolIntent):
        from pydantic_core import to_jsonable_python

        return events.ToolOutcome(to_jsonable_python(value, bytes_mode="base64"))
    if isinstance(intent, events.ModelIntent):
        return events.ModelOutcome(as_reply(value, index).message)
    if isinstance(intent, events.ShellIntent) and isinstance(value, str):
        return events.ShellOutcome(stdout=value)
    if isinstance(intent, events.ReadIntent) and isinstance(value, str | bytes):
        content = BytesIO(value.encode() if isinstance(value, str) else value)
        blob, size = branch.store.graph.objects.put_file(content.read)
        return events.ReadOutcome(blob.hex(), size)
    return intent.outcome() if value is None else value
