"""All that a guest can ask for. It reaches only the scopes, commits, tasks and tools that it was handed."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any

import msgspec

from shepherd.engine import options
from shepherd.engine.scheduler import TaskContext
from shepherd.errors import InvalidValue
from shepherd.runtime import body
from shepherd.runtime.agent.loop import ask_once, run_agent
from shepherd.runtime.isolated.signatures import SchemaType
from shepherd.runtime.scope import Scope
from shepherd.runtime.task import as_task
from shepherd.runtime.tool import Tool
from shepherd.trace.commits import Commit

if TYPE_CHECKING:
    from shepherd.runtime.isolated.host import Host


class Services:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._commits: dict[int, Commit] = {}

    async def serve(self, op: str, context: TaskContext, data: Any) -> Any:
        host = self._host
        match op, data:
            case "observe", ["now" | "random" as name]:
                return body.observed(name)
            case "ask", [str(prompt), dict(schema), dict(given)]:
                chosen = options.combine(context.options, host.options(given))
                return host.pack(await ask_once(context, prompt, SchemaType(schema, "The reply"), chosen))
            case "agent", [str(instructions), dict(arguments), dict(schema), str(what)]:
                result = SchemaType(schema, what)
                return host.pack(
                    await run_agent(context, instructions, host.unpack(arguments), arguments, result)
                )
            case "tool", [reference, dict(arguments)] if isinstance(tool := host.unpack(reference), Tool):
                return host.pack((await tool.perform(context, host.unpack(arguments))).value)
            case "current", []:
                return host.refer(context.run.branch.scope)
            case "commit.read", [number, str(path)]:
                return _text(self._commit(number).read(path))
            case "scope", [None, str(method), *arguments]:
                return await self._on_scope(context.run.branch.scope, method, arguments)
            case "scope", [reference, str(method), *arguments] if isinstance(
                it := host.unpack(reference), Scope
            ):
                return await self._on_scope(it, method, arguments)
        raise InvalidValue(f"A loaded task cannot ask for {op!r:.40} with these arguments.")

    async def _on_scope(self, scope: Scope, method: str, arguments: list[Any]) -> Any:
        host = self._host
        match method, arguments:
            case "name", []:
                return scope.name
            case "head", []:
                return self._handed(scope.head)
            case "log", []:
                return [self._handed(commit) for commit in scope.log()]
            case "messages", []:
                return msgspec.to_builtins(scope.messages())
            case "usage", []:
                return msgspec.to_builtins(scope.usage)
            case "sh", [command, timeout]:
                return msgspec.to_builtins(await scope.sh(command, timeout=timeout))
            case "read", [str(path)]:
                return _text(await scope.read(path))
            case "write", [str(path), str(data)]:
                return await scope.write(path, base64.b64decode(data))
            case "run", [task]:
                return host.pack(await scope.run(as_task(host.unpack(task))))
            case "resume", [task]:
                return host.pack(await scope.resume(task and as_task(host.unpack(task))))
            case "fork", [at, name, str() | None as model]:
                host.check_model(model)
                return host.refer(await scope.fork(at and self._commit(at), name=name, model=model))
            case "merge", [dict(child), on_conflict] if isinstance(it := host.unpack(child), Scope):
                return msgspec.to_builtins(await scope.merge(it, on_conflict=on_conflict))
            case "revert", [to]:
                return msgspec.to_builtins(await scope.revert(self._commit(to)))
            case "discard", []:
                return msgspec.to_builtins(await scope.discard())
            case "inject", [text]:
                return await scope.inject(text)
            case "diff", [other]:
                diff = await scope.diff(other and self._commit(other))
                return diff.paths, diff.patch()
        raise InvalidValue(f"A loaded task cannot call {method!r:.40} on a scope with these arguments.")

    def _handed(self, commit: Commit) -> dict[str, Any]:
        self._commits[commit.seq] = commit
        facts = {name: getattr(commit, name) for name in ("id", "index", "parents", "tree", "seq")}
        return {**facts, "event": msgspec.to_builtins(commit.event)}

    def _commit(self, number: object) -> Commit:
        if not isinstance(number, int) or number not in self._commits:
            raise InvalidValue(
                "A loaded task cannot name commits.", hint="Use one from scope.head or scope.log()."
            )
        return self._commits[number]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
