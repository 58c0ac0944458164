"""`@sp.tool`: the user's own async function as a recorded effect."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import cached_property
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_args, overload

from shepherd.engine.code import Definition
from shepherd.engine.current import on_current
from shepherd.engine.interception import maybe_await
from shepherd.engine.run import Step, TaskContext
from shepherd.engine.scheduler import InContext
from shepherd.errors import Denied, InvalidValue, OutcomeUnknown, ShepherdError
from shepherd.presentation.summary import call
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.values import REFERENCE, Handle, Signature
from shepherd.trace.events import ToolIntent, ToolOutcome
from shepherd.trace.info import Info

P = ParamSpec("P")
R = TypeVar("R")

Tier = Literal["pure", "reversible", "compensable", "irreversible"]


def local_names(depth: int) -> dict[str, Any]:
    """The classes defined in a calling function, which annotations written as strings may name."""
    frame = sys._getframe(depth + 1)
    names = {} if frame.f_locals is frame.f_globals else frame.f_locals
    return {
        name: value for name, value in names.items() if isinstance(value, type) or inspect.ismodule(value)
    }


def check_async(function: object, decorator: str) -> None:
    if not inspect.iscoroutinefunction(function):
        name = getattr(function, "__name__", repr(function))
        raise InvalidValue(
            f"@sp.{decorator} needs an async function, and {name} is not one.", hint="Write `async def`."
        )


class Tool(Definition, Handle, Generic[P, R]):
    def __init__(
        self,
        function: Callable[P, Awaitable[R]],
        tier: Tier,
        compensate: Callable[..., object] | None,
        names: dict[str, Any],
    ) -> None:
        super().__init__(function)
        self.tier = tier
        self.compensate = compensate
        self._names = names

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function, self._names)

    def _reference(self, codec: ReferenceCodec) -> dict[str, Any]:
        return {REFERENCE: "tool", "ref": codec.code(self)}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> ToolUse[R]:
        return ToolUse(self, self.signature.bind(args, kwargs, {}))

    async def perform(
        self, context: TaskContext, arguments: dict[str, Any], seconds: float | None = None
    ) -> Step[ToolIntent]:
        """The step's `value` is the result."""
        run = context.run
        with ReferenceCodec(run.handles) as asked:
            data, arguments = self.signature.record(arguments)
        returned: list[Handle] = []

        async def act(step: Step[ToolIntent]) -> None:
            given = arguments
            if step.intent.args != data:
                with ReferenceCodec(run.handles, asked.objects):
                    given = self.signature.decode(step.intent.args)
            if not (self.tier == "pure" and run.reuse(step)):
                await self._run(step, given, returned)

        info: Info = {"ref": self.ref, "file": self.file} if self.compensate else {}
        step = await run.perform(
            context, ToolIntent(self.name, data, self.tier), act, seconds=seconds, info=info
        )
        with ReferenceCodec(run.handles, returned, step.result.info):
            step.value = self.signature.result.decode(step.outcome(ToolOutcome).result)
        return step

    async def _run(self, step: Step[ToolIntent], arguments: dict[str, Any], returned: list[Handle]) -> None:
        branch, took_effect = step.branch, False
        if self.tier in ("compensable", "irreversible"):
            ledger, intent = branch.store.ledger, step.commit.seq
            step.also = lambda outcome: ledger.mark_finished(
                intent, branch.id, outcome if took_effect else None
            )
            if step.resumed and ledger.lost(intent, branch.id):
                self._settle_unknown(step)
            if self.tier == "irreversible" and not step.approved and step.run.would_repeat(self.name):
                await self._require_approval(step)
            if self.compensate:
                branch.session.objects[intent, "tool"] = self
            ledger.mark_started(intent, branch.id)
        with InContext(TaskContext(step.run, step.at, step.context.options, is_ordered=False)):
            result = await self._call(arguments)
        took_effect = True
        with ReferenceCodec(step.run.handles) as codec:
            outcome = self._outcome(result)
        returned += codec.objects
        info = codec.info()
        if step.intent is not step.asked:
            info["args"] = step.intent.args
        step.finish(outcome, info=info)

    def _outcome(self, result: object) -> ToolOutcome:
        return ToolOutcome(self.signature.result.record(result)[0])

    async def _require_approval(self, step: Step[ToolIntent]) -> None:
        if step.run.approve is None or not await maybe_await(step.run.approve(step.intent)):
            raise Denied(
                f"{call(self.name, step.intent.args)} is irreversible, and the recorded run called that tool already.",
                hint="Pass approve= to replay to allow it.",
            )

    async def _call(self, arguments: dict[str, Any]) -> object:
        return await self.signature.call(self.function, arguments)

    def _settle_unknown(self, step: Step[ToolIntent]) -> None:
        what = call(self.name, step.intent.args)
        if step.run.unknown == "skip":
            raise ShepherdError(
                f"{what} was interrupted and not tried again. It may or may not have happened."
            )
        if step.run.unknown != "retry":
            raise OutcomeUnknown(
                f"The outcome of {what} is unknown: it was started at step {step.commit.index}, and the run "
                "ended before it did.",
                hint='Check whether it happened, then resume with unknown="retry" to call it '
                'again or unknown="skip" to go on without it (--unknown on the command line).',
            )

    async def undo(self, arguments: dict[str, Any], result: object) -> None:
        """Run the compensation. Its parameters get the arguments of those names; any other gets the result."""
        assert self.compensate is not None
        signature = inspect.signature(self.compensate)
        values: dict[str, Any] = {}
        for name, each in signature.parameters.items():
            if each.kind is each.VAR_KEYWORD:
                values[name] = {
                    key: value for key, value in arguments.items() if key not in signature.parameters
                }
            elif each.kind is each.VAR_POSITIONAL:
                values[name] = (result,)
            elif name in arguments or name == "result" or each.default is each.empty:
                values[name] = arguments.get(name, result)
        bound = inspect.BoundArguments(signature, values)
        bound.apply_defaults()
        await maybe_await(self.compensate(*bound.args, **bound.kwargs))

    def __repr__(self) -> str:
        return f"<Tool {self.name} ({self.tier})>"


class ToolUse(Coroutine[Any, Any, R]):
    """A tool with its arguments. Await it inside a task, or hand it to `scope.emit`."""

    def __init__(self, tool: Tool[Any, R], arguments: dict[str, Any]) -> None:
        self.tool = tool
        self.arguments = arguments

    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, R]:
        async def use() -> R:
            step = await on_current(
                f"The tool {self.tool.name}", lambda context: self.tool.perform(context, self.arguments)
            )
            return step.value  # type: ignore[no-any-return]

        return use()

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


@overload
def tool(function: Callable[P, Awaitable[R]], /) -> Tool[P, R]: ...
@overload
def tool(
    *, tier: Tier | None = None, compensate: Callable[..., object] | None = None
) -> Callable[[Callable[P, Awaitable[R]]], Tool[P, R]]: ...
def tool(
    function: Any = None, /, *, tier: Tier | None = None, compensate: Callable[..., object] | None = None
) -> Any:
    """Make a typed async function a recorded effect, for bodies to await and agents to call.

    It is irreversible unless `tier` or `compensate` says otherwise. It runs unconfined, in this process.
    """
    tier = tier or ("compensable" if compensate else "irreversible")
    if tier not in get_args(Tier):
        raise InvalidValue(f"There is no tier {tier!r}.", hint=f"Use one of: {', '.join(get_args(Tier))}.")
    if (tier == "compensable") != callable(compensate):
        raise InvalidValue('Give tier="compensable" and a function as compensate= together, or neither.')
    names = local_names(1)

    def decorate(function: Any) -> Tool[Any, Any]:
        check_async(function, "tool")
        made: Tool[Any, Any] = Tool(
            function, tier, compensate.function if isinstance(compensate, Tool) else compensate, names
        )
        made.register()
        return made

    return decorate if function is None else decorate(function)
