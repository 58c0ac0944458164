"""mini-swe-agent on Shepherd's own effects: its model calls and commands are recorded, so a fork repeats none.

The agent is synchronous. It runs in a thread, and hands each effect to the task that started it.
"""

from __future__ import annotations

import asyncio
import os
import shlex
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel

from shepherd.engine import failures
from shepherd.engine.run import Step, TaskContext, current_context
from shepherd.errors import AgentFailed, Denied, InvalidValue, ShepherdError
from shepherd.extras import advice
from shepherd.models.dialects.base import FIELD
from shepherd.models.dialects.chat import Chat, to_wire
from shepherd.models.wire import Json
from shepherd.runtime import effects
from shepherd.runtime.agent.task import task as as_a_task
from shepherd.runtime.conversation import Conversation, check_limits, upcoming_notes
from shepherd.trace.events import ModelIntent, ModelOutcome, ShellOutcome
from shepherd.trace.messages import Message

os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
try:
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.exceptions import FormatError
    from minisweagent.models.utils import actions_text, actions_toolcall
except ImportError as error:
    raise ShepherdError(f"mini-swe-agent cannot be imported ({error}).", hint=f"{advice('mini')}") from None

_FENCE = "```mswea_bash_command"
T = TypeVar("T")


class _Stopped(BaseException):
    """Ends the agent's thread. It is no `Exception`, so that the agent's own handlers do not catch it."""


class _Bridge:
    """Carries calls from the agent's thread to the task on the event loop, one at a time."""

    def __init__(self, context: TaskContext) -> None:
        self.context = context
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[tuple[Callable[[], Awaitable[Any]], Future[Any]] | None] = (
            asyncio.Queue()
        )
        self._latest: Future[Any] = Future()
        self._lock = threading.Lock()
        self._stopped = False

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Have the task do `work`, and block until it is done. This is called from the agent's thread."""
        with self._lock:
            if self._stopped:
                raise _Stopped
            result = Future[T]()
            self._latest = result
            self._loop.call_soon_threadsafe(self._requests.put_nowait, (work, result))
        return result.result()

    async def serve(self, agent: Callable[[], T]) -> T:
        """Run the agent in a thread, and serve its calls until it ends."""
        ended = Future[T]()

        def run() -> None:
            try:
                ended.set_result(agent())
            except BaseException as error:
                ended.set_exception(error)
            with suppress(RuntimeError):  # The loop may be gone, if the task was stopped.
                self._loop.call_soon_threadsafe(self._requests.put_nowait, None)

        threading.Thread(target=run, daemon=True).start()
        try:
            while request := await self._requests.get():
                work, result = request
                try:
                    result.set_result(await work())
                except Exception as error:
                    if failures.interrupts(error):
                        raise
                    result.set_exception(error)
            return ended.result()
        finally:
            with self._lock:
                self._stopped = True
                if not self._latest.done():
                    self._latest.set_exception(_Stopped())


class ModelConfig(BaseModel):
    """mini-swe-agent's model settings that concern no provider. With `action_regex`, commands come as text."""

    observation_template: str = (
        "{{ output.exception_info }}\nexit {{ output.returncode }}\n{{ output.output }}"
    )
    format_error_template: str = "{{ error }}"
    action_regex: str = ""


class Model:
    """mini-swe-agent's Model protocol, on the scope's model."""

    def __init__(self, bridge: _Bridge, config: Json) -> None:
        self.config = ModelConfig(**config)
        self._bridge = bridge
        tools = [] if self.config.action_regex else [actions_toolcall.BASH_TOOL]
        self._tools = Chat().tools([{FIELD: "tools", "content": tools}])
        self._talk = Conversation(bridge.context.options, self._tools)
        self._known: list[Message] = []
        """The agent's messages that have been added to the conversation."""
        self._turns = 0

    async def _send(self, messages: list[Message]) -> Step[ModelIntent]:
        context = self._bridge.context
        if messages[: len(self._known)] != self._known:  # The agent has rewritten its history.
            usage = self._talk.usage
            self._talk = Conversation(context.options, self._tools)
            self._talk.usage = usage
            self._known = []
        self._talk.add(*messages[len(self._known) :])
        notes, recorded = await upcoming_notes(context)
        if not recorded:
            check_limits(context.options, self._turns, self._talk.usage)
        self._known, self._turns = messages, self._turns + 1
        return await self._talk.send(context, notes)

    def query(self, messages: list[Json], **kwargs: Any) -> Json:
        own = [message for each in messages for message in Chat().read_item(each)]
        step = self._bridge.call(lambda: self._send(own))
        outcome = step.outcome(ModelOutcome)
        reply = outcome.message
        extra = {"cost": step.result.usage.cost or 0.0, "timestamp": step.result.time}
        try:
            actions = self._actions(reply, outcome.stop)
        except FormatError as error:
            error.messages[0]["extra"].update(extra)
            # The agent forgets such a reply. The model does not, and each of its calls needs a result.
            self._talk.add(
                *(
                    Message("tool", "Not run.", tool_call_id=call.id, is_error=True)
                    for call in reply.tool_calls
                )
            )
            raise
        message = to_wire(Message("assistant", reply.content, reply.tool_calls))
        self._known = [*self._known, *Chat().read_item(message)]
        return {"content": "", **message, "extra": {**extra, "actions": actions}}

    def _actions(self, reply: Message, stop: str) -> Any:
        about = {
            "format_error_template": self.config.format_error_template,
            "template_kwargs": {"finish_reason": stop or "stop"},
        }
        if self.config.action_regex:
            return actions_text.parse_regex_actions(
                reply.content, action_regex=self.config.action_regex, **about
            )
        calls = [SimpleNamespace(id=call.id, function=call) for call in reply.tool_calls]
        return actions_toolcall.parse_toolcall_actions(calls, **about)

    def format_message(self, **kwargs: Any) -> Json:
        return kwargs

    def format_observation_messages(
        self, message: Json, outputs: list[Json], template_vars: Json | None = None
    ) -> Any:
        return actions_toolcall.format_toolcall_observation_messages(
            actions=message.get("extra", {}).get("actions", []),
            outputs=outputs,
            observation_template=self.config.observation_template,
            template_vars=template_vars,
        )

    def get_template_vars(self, **kwargs: Any) -> Json:
        return self.config.model_dump()

    def serialize(self) -> Json:
        return {"info": {"config": {"model": self.config.model_dump(), "model_type": f"{__name__}.Model"}}}


class Environment(LocalEnvironment):  # type: ignore[misc]
    """mini-swe-agent's Environment protocol, on the scope's sandbox. Each command gets a new shell, as it expects."""

    def __init__(self, bridge: _Bridge, config: Json) -> None:
        super().__init__(**config)
        self._bridge = bridge
        self._host: Json = {}

    def _sh(self, command: str, timeout: float | None) -> ShellOutcome:
        intent = effects.shell_intent(command, timeout, "")
        return self._bridge.call(
            lambda: effects.perform(self._bridge.context, intent, secrets=self.config.env)
        ).outcome(ShellOutcome)

    def execute(self, action: Json, cwd: str = "", *, timeout: int | None = None) -> Json:
        cwd, timeout = cwd or self.config.cwd, timeout or self.config.timeout
        command = str(action.get("command", ""))
        if cwd:
            command = f"cd -- {shlex.quote(cwd)} || exit\n{command}"
        try:
            done = self._sh(command, timeout)
        except (Denied, InvalidValue) as error:
            return {"output": "", "returncode": -1, "exception_info": f"{type(error).__name__}: {error}"}
        output = {
            "output": done.stdout + done.stderr,
            "returncode": -1 if done.timed_out else done.exit_code,
            "exception_info": f"The command timed out after {timeout} s." if done.timed_out else "",
        }
        self._check_finished(output)
        return output

    def get_template_vars(self, **kwargs: Any) -> Json:
        """The system is asked through the sandbox, so that a fork on another machine has the same prompt."""
        if not self._host:
            lines = self._sh("uname -s; uname -r; uname -v; uname -m", 60).stdout.splitlines()
            names = ("system", "release", "version", "machine")
            self._host = dict.fromkeys(names, "") | dict(zip(names, lines, strict=False))
        return {**self.config.model_dump(), **self._host, **kwargs}


async def drive(agent: Callable[[Model, Environment], T], config: Json | None = None) -> T:
    """Inside a task: call `agent` with a model and an environment, which take their sections of `config`."""
    if (context := current_context()) is None:
        raise ShepherdError(
            "drive() works only inside a task.", hint="Call it from a function with @sp.task."
        )
    bridge, config = _Bridge(context), config or {}
    model = Model(bridge, config.get("model", {}))
    environment = Environment(bridge, config.get("environment", {}))
    return await bridge.serve(lambda: agent(model, environment))


@as_a_task
async def mini_swe_agent(task: str, config: str = "mini.yaml") -> str:
    """Run mini-swe-agent's default agent with one of its configurations, and give what it submits."""
    try:
        settings = get_config_from_spec(config)
    except FileNotFoundError:
        raise InvalidValue(
            f"There is no configuration {config}.", hint="Give a YAML file, or a name such as mini.yaml."
        ) from None
    if _FENCE in str(settings.get("agent")):  # mini-swe-agent's own command is told so by a flag.
        settings["model"] = {"action_regex": rf"(?s){_FENCE}\s*\n(.*?)\n```", **settings.get("model", {})}
    ended = await drive(
        lambda model, env: DefaultAgent(model, env, **settings.get("agent", {})).run(task), settings
    )
    if ended.get("exit_status") != "Submitted":
        raise AgentFailed(
            f"mini-swe-agent ended with {ended.get('exit_status')}.",
            hint=f"See the log, and its limits in {config}.",
        )
    return str(ended.get("submission", ""))
