"""The loop: ask the model, run what it calls, and go on until it gives a result.

It is an ordinary body, so it resumes by replay. What it tells the model therefore goes by the version that the run
was recorded with: see `prompts`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from shepherd.engine import failures
from shepherd.engine.options import Options
from shepherd.engine.run import TaskContext, current_context, out_of_time
from shepherd.errors import InvalidValue, LimitExceeded, ShepherdError
from shepherd.runtime.agent import actions, textmode
from shepherd.runtime.agent.actions import Action, Turn
from shepherd.runtime.agent.prompts import prompts_of
from shepherd.runtime.agent.results import FINISH, Expected
from shepherd.runtime.conversation import Conversation, check_limits, upcoming_notes
from shepherd.runtime.values import Type
from shepherd.trace import codec
from shepherd.trace.events import ModelOutcome
from shepherd.trace.messages import Message, ToolCall

MAX_TURNS = 100
_MAX_CUTS = 3


async def ask_once(context: TaskContext, prompt: str, kind: Type, options: Options) -> Any:
    expected, talk = Expected(kind, context.version), Conversation(options)
    if system := options.get("system"):
        talk.add(Message("system", system))
    talk.add(*_examples(options))
    talk.add(Message("user", f"{prompt}\n\n{expected.instruction()}" if expected.is_typed else prompt))
    while True:
        reply = _accepted((await talk.send(context, seconds=options.get("timeout"))).outcome(ModelOutcome))
        if reply.stop == "length" and not options.get("max_output_tokens"):
            raise ShepherdError(
                "The model's reply was cut off.", hint="Set max_output_tokens, higher or to accept that."
            )
        try:
            return expected.from_text(reply.message.content)
        except InvalidValue as error:
            talk.add(Message("user", expected.complaint(error)))


def _examples(options: Options) -> Iterator[Message]:
    for prompt, reply in options.get("examples") or ():
        yield from (Message("user", prompt), Message("assistant", reply))


def _accepted(reply: ModelOutcome) -> ModelOutcome:
    if reply.stop == "refusal":
        raise ShepherdError(
            f"The model refused: {reply.message.content or 'no reason given'}.",
            hint="Reword the task, or fork before that step with another model.",
        )
    return reply


class Agent:
    def __init__(
        self, context: TaskContext, tools: Sequence[Action], expected: Expected, prompt: str
    ) -> None:
        self._context = context
        self._options = context.options
        self._expected = expected
        self._prompts = prompts_of(context.version)
        self._text_mode = bool(context.options.get("text_mode"))
        self._tools = {tool.spec.name: tool for tool in tools}
        if len(self._tools) < len(tools) or FINISH in self._tools:
            names = ", ".join([*(tool.spec.name for tool in tools), FINISH])
            raise InvalidValue(f"Two tools have the same name, among: {names}.", hint="Rename yours.")
        self._seconds = 0.0
        self._result: list[Any] = []
        if self._text_mode:
            extra = [tool.spec for tool in tools if tool not in actions.STANDARD]
            system = (context.options.get("system") or textmode.SYSTEM) + textmode.describe(extra)
            self._talk = Conversation(context.options)
            ending = expected.instruction() if expected.is_typed else ""
        else:
            system = context.options.get("system") or self._prompts.system
            finish = [expected.spec()] if expected.is_typed else []
            self._talk = Conversation(context.options, [*(tool.spec for tool in tools), *finish])
            ending = f"End by calling {FINISH} with the result." if finish else ""
        self._talk.add(Message("system", system), *_examples(context.options))
        self._talk.add(Message("user", f"{prompt}\n\n{ending}".strip()))

    async def run(self) -> Any:
        turns = cuts = 0
        while True:
            notes, recorded = await upcoming_notes(self._context)
            if self._result and not notes:
                return self._result[-1]
            self._result.clear()
            if not recorded:
                self._check_limits(turns)
                if cuts > _MAX_CUTS and not self._talk.settings_changed:
                    raise LimitExceeded(
                        f"{cuts} replies in a row were cut off.",
                        hint="Resume with a higher max_output_tokens.",
                    )
            turn = self._turn()
            reply = _accepted(
                turn.count(await self._talk.send(self._context, notes, turn.seconds)).outcome(ModelOutcome)
            )
            self._seconds += turn.spent
            turns, cuts = turns + 1, 0 if await self._respond(reply) else cuts + 1

    def _check_limits(self, turns: int) -> None:
        check_limits({"max_turns": MAX_TURNS, **self._options}, turns, self._talk.usage)
        if (left := self._turn().seconds) is not None and left <= 0:
            raise out_of_time()

    def _turn(self) -> Turn:
        """Time is the sum of the recorded durations, so a replay reaches the limit where the run did."""
        context, limit = current_context(), self._options.get("timeout")
        assert context is not None
        return Turn(context, None if limit is None else limit - self._seconds)

    async def _respond(self, reply: ModelOutcome) -> bool:
        """Act on a reply. False if it was cut off before anything in it could be used."""
        text = reply.message.content
        calls = textmode.calls(text, list(self._tools)) if self._text_mode else list(reply.message.tool_calls)
        if reply.stop == "length" and not (self._text_mode and calls):  # A closed block is whole.
            refusals = [
                Message("tool", self._prompts.cut_off, tool_call_id=call.id, is_error=True) for call in calls
            ]
            self._talk.add(*refusals or [Message("user", self._prompts.cut_off)])
            return False
        if calls:
            results = await self._call_all(calls)
            self._talk.add(*([textmode.results(results)] if self._text_mode else results))
        else:
            try:
                self._result.append(self._expected.from_text(text))
            except InvalidValue as error:
                self._talk.add(Message("user", self._expected.complaint(error)))
        return True

    async def _call_all(self, calls: Sequence[ToolCall]) -> list[Message]:
        """The user's tools run at once. Calls that touch the files run in the order given, beside them."""
        results: dict[int, Message] = {}

        async def in_order(numbers: list[int]) -> float:
            turn = self._turn()
            for number in numbers:
                results[number] = await self._call(turn, calls[number])
            return turn.spent

        free = [
            n
            for n, call in enumerate(calls)
            if call.name in self._tools and not self._tools[call.name].ordered
        ]
        groups = list(filter(None, [[n for n in range(len(calls)) if n not in free], *([n] for n in free)]))
        if len(groups) == 1:
            self._seconds += await in_order(groups[0])
        else:
            tasks = [asyncio.ensure_future(in_order(group)) for group in groups]
            try:
                self._seconds += max(await asyncio.gather(*tasks))
            finally:
                for task in tasks:
                    task.cancel()
        return [results[number] for number in range(len(calls))]

    async def _call(self, turn: Turn, call: ToolCall) -> Message:
        finishing = call.name == FINISH and self._expected.is_typed
        try:
            arguments = _arguments(call)
            if finishing:
                self._result.append(self._expected.from_json(arguments.get("result", arguments)))
                return Message("tool", "Accepted.", tool_call_id=call.id)
            if call.name not in self._tools:
                raise InvalidValue(f"There is no tool {call.name}. The tools are: {', '.join(self._tools)}.")
            text = await self._tools[call.name].run(turn, arguments)
            return Message("tool", actions.shorten(text), tool_call_id=call.id)
        except Exception as error:
            if failures.interrupts(error):
                raise
            if finishing and isinstance(error, InvalidValue):
                text = self._expected.complaint(error)
            else:
                text = f"{type(error).__name__}: {error}"
            return Message("tool", actions.shorten(text), tool_call_id=call.id, is_error=True)


def _arguments(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = codec.decode(call.arguments.strip().encode(errors="replace") or b"{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidValue("The arguments are not a valid JSON object.", hint="Call the tool again.")
    return arguments
