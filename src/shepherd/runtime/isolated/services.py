"""All that a guest can ask for. It reaches only the scopes, commits, tasks and tools that it was handed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, cast

from shepherd.engine import options
from shepherd.engine.current import on_current
from shepherd.engine.options import Options
from shepherd.engine.run import TaskContext
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime import body
from shepherd.runtime.agent.loop import ask_once
from shepherd.runtime.agent.task import run_agent
from shepherd.runtime.isolated.remote import LENT, Marshaller
from shepherd.runtime.isolated.signatures import SchemaType
from shepherd.runtime.scope import Scope
from shepherd.runtime.tool import Tool, ToolUse
from shepherd.trace.commits import Commit
from shepherd.trace.events import ToolIntent
from shepherd.workspace.policy import UNTRUSTED, ScopePolicy


class Services:
    def __init__(self, host: Marshaller, policy: ScopePolicy) -> None:
        self._host = host
        self._policy = policy
        self._entered: dict[int, AsyncExitStack] = {}
        """The blocks that the guest is in, such as an interceptor's. They end when it does."""

    async def serve(self, op: str, data: Any) -> Any:
        host = self._host
        match op, data:
            case "observe", ["now" | "random" as name]:
                return body.observed(name)
            case "current", []:
                return host.marshal(body.current())
            case "ask", [str(prompt), dict(schema), dict(given)]:

                async def ask(context: TaskContext) -> Any:
                    chosen = options.combine(context.options, self.options(given))
                    return await ask_once(context, prompt, SchemaType(schema, "The reply"), chosen)

                return host.pack(await on_current("sp.ask()", ask))
            case "agent", [str(instructions), dict(shown), dict(schema), str(what)]:

                async def run(context: TaskContext) -> Any:
                    return await run_agent(
                        context, instructions, self._each(shown), shown, SchemaType(schema, what)
                    )

                return host.pack(await on_current("An agent", run))
            case "tool", [target, reference, dict(arguments)] if isinstance(
                tool := host.unpack(reference), Tool
            ):
                return host.pack(await self._use(target, "emit", [ToolUse(tool, self._each(arguments))], {}))
            case "use" | "run", [target, str(name), args, kwargs]:
                result = await self._use(target, name, host.unmarshal(args), host.unmarshal(kwargs))
                return host.pack(result) if op == "run" else host.marshal(result)
        raise InvalidValue(f"A loaded task cannot ask for {op!r:.40} with these arguments.")

    def _each(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: self._host.unpack(value) for name, value in arguments.items()}

    async def _use(self, reference: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = body.current() if reference is None else self._host.follow(reference)
        access = next((members.get(name) for kind, members in LENT.items() if isinstance(target, kind)), None)
        if access is None:
            raise InvalidValue(f"A loaded task cannot use {name!r:.40} of that object.")
        if name in ("__enter__", "__aenter__"):
            block = self._entered.setdefault(id(target), AsyncExitStack())
            return (
                block.enter_context(target)
                if name == "__enter__"
                else await block.enter_async_context(target)
            )
        if name in ("__exit__", "__aexit__"):
            return await self._entered.pop(id(target)).aclose()
        member = getattr(target, name)
        if access == "value":
            return member
        if isinstance(target, Scope):
            self._restrict(member, args, kwargs)
        result = member(*args, **kwargs)
        return await result if access == "async" else result

    def _restrict(self, method: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        """Keep a call of a scope's method to what the guest was handed."""
        if method.__name__ == "apply":
            raise ShepherdError(
                "scope.apply is not open to a loaded task, as it writes outside the sandbox.",
                hint="Call it from the code that loads it.",
            )
        signature = inspect.signature(method)
        given = signature.bind(*args, **kwargs).arguments
        for name, value in given.items():
            if "Ref" in signature.parameters[name].annotation and not isinstance(
                value, Commit | Scope | None
            ):
                raise InvalidValue(
                    "A loaded task cannot name commits.", hint="Use one from scope.head or scope.log()."
                )
            if isinstance(value, ToolIntent):
                raise InvalidValue(
                    "A loaded task cannot name tools.", hint="Emit the call of one that it was handed."
                )
        self.check_model(given.get("model"))
        if method.__name__ == "intercept":
            kwargs["name"] = f"{UNTRUSTED}{given.get('name') or getattr(given['handler'], '__name__', '')}"

    def options(self, data: Any) -> Options:
        given = cast(Options, self._host.unpack(dict(data)))
        self.check_model(given.get("model"))
        return options.combine({}, given)

    def check_model(self, model: object) -> None:
        if isinstance(model, str) and model.startswith("hf:") and model != self._policy.model:
            raise InvalidValue(
                f"A loaded task cannot have {model} loaded outside its sandbox.",
                hint="Use the scope's model.",
            )

    async def close(self) -> None:
        while self._entered:
            await self._entered.popitem()[1].aclose()
