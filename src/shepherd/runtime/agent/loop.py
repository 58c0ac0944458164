"""The loop: ask the model, run what it calls, and go on until it gives a result.

It is an ordinary body, so it resumes by replay. What it tells the model therefore goes by the version that the run
was recorded with: see `prompts`.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from shepherd.engine import failures
from shepherd.engine.options import Options
from shepherd.engine.run import TaskContext, current_context, out_of_time
from shepherd.errors import ContextFull, InvalidValue, LimitExceeded, ModelError, ShepherdError
from shepherd.models import textcalls
from shepherd.runtime.agent import actions, codeblocks, textmode
from shepherd.runtime.agent.actions import Action, Illustrated, Turn
from shepherd.runtime.agent.compaction import Compactor
from shepherd.runtime.agent.prompts import prompts_of
from shepherd.runtime.agent.results import FINISH, Expected
from shepherd.runtime.conversation import Conversation, check_limits, upcoming_notes
from shepherd.runtime.values import Type
from shepherd.trace import codec
from shepherd.trace.events import Compaction, ModelIntent, ModelOutcome, TaskEnd
from shepherd.trace.messages import Message, ToolCall, Usage

MAX_TURNS = 100
_MAX_IN_A_ROW = 3
_ABOUT_IMAGES = re.compile(r"\bimage|vision\b|multi-?modal", re.IGNORECASE)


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
        self, context: TaskContext, tools: Sequence[Action], expected: Expected, prompt: str, guidance: str
    ) -> None:
        """`guidance` is the project's own instructions, which follow the system prompt."""
        self._context = context
        self._options = options = context.options
        self._expected = expected
        self._prompts = prompts_of(context.version)
        self._text_mode = bool(options.get("text_mode"))
        self._tools = {tool.spec.name: tool for tool in tools}
        if len(self._tools) < len(tools) or FINISH in self._tools:
            names = ", ".join([*(tool.spec.name for tool in tools), FINISH])
            raise InvalidValue(f"Two tools have the same name, among: {names}.", hint="Rename yours.")
        self._seconds = 0.0
        self._head = context.run.last
        self._turns = self._cuts = self._unreadable = 0
        """The replies so far, and how many in a row were cut off, or had a call that cannot be read."""
        self._reminder = ""
        """What followed the latest results, if their calls came as text."""
        self._invites_file = False
        """Whether the model has been told that a code block will be saved."""
        self._result: list[Any] = []
        if self._text_mode:
            extra = [tool.spec for tool in tools if tool.spec.name not in actions.STANDARD]
            system = (options.get("system") or textmode.SYSTEM) + textmode.describe(extra)
            self._talk = Conversation(options)
            ending = expected.instruction() if expected.is_typed else ""
        else:
            system = options.get("system") or self._prompts.system
            finish = [expected.spec()] if expected.is_typed else []
            through = textcalls.Trimming if self._prompts.runs_text_calls else lambda model: model
            self._talk = Conversation(options, [*(tool.spec for tool in tools), *finish], through)
            ending = f"End by calling {FINISH} with the result." if finish else ""
        self._talk.add(Message("system", f"{system}\n\n{guidance}" if guidance else system))
        self._talk.add(*_examples(options), Message("user", f"{prompt}\n\n{ending}".strip()))
        self._compactor = Compactor(context, self._talk, self._talk.messages)

    async def run(self) -> Any:
        was_live = False
        while True:
            notes, is_recorded = await upcoming_notes(self._context)
            recorded = self._recorded_call()
            compaction = recorded.compaction if recorded else None
            if self._result and not notes and not compaction:
                return self._result[-1]
            if self._result and self._has_ended():  # A follow-up has the whole of each limit.
                self._turns, self._seconds, self._talk.usage = 0, 0.0, Usage()
            self._result.clear()
            if not is_recorded:
                self._check_limits(was_live)
                compaction = self._compactor.due()
            was_live = not is_recorded
            if reply := await self._ask(notes, compaction):
                self._turns += 1
                await self._respond(_accepted(reply))

    def _has_ended(self) -> bool:
        """Whether the task's end was recorded after the latest reply, and before the agent's next call."""
        context = self._context
        for commit in context.run.branch.log()[self._head.index :]:
            if commit.event.at in (context.position, context.upcoming):
                return isinstance(commit.event, TaskEnd)
        return False

    def _recorded_call(self) -> ModelIntent | None:
        """The agent's next effect, if that is a model call in the record."""
        entry = self._context.run.replayer.entries.get(self._context.upcoming)
        return entry.request.event if entry and isinstance(entry.request.event, ModelIntent) else None

    def _check_limits(self, was_live: bool) -> None:
        """`was_live` says that the latest call was made by this run, and not before a resume."""
        check_limits({"max_turns": MAX_TURNS, **self._options}, self._turns, self._talk.usage)
        if (left := self._turn().seconds) is not None and left <= 0:
            raise out_of_time(self._context.run.branch)
        if self._cuts > _MAX_IN_A_ROW and not self._talk.settings_changed:
            raise LimitExceeded(
                f"{self._cuts} replies in a row were cut off.", hint="Resume with a higher max_output_tokens."
            )
        if self._unreadable > _MAX_IN_A_ROW and was_live:
            raise ModelError(
                f"The model's server left {self._unreadable} tool calls in a row as text that cannot be read.",
                hint="Turn on the server's tool-call parser for this model (--jinja in llama-server, "
                "--tool-call-parser in vLLM and SGLang) and resume, or run the task again with text_mode.",
            )

    def _turn(self) -> Turn:
        """Time is the sum of the recorded durations, so a replay reaches the limit where the run did."""
        context, limit = current_context(), self._options.get("timeout")
        assert context is not None
        return Turn(context, None if limit is None else limit - self._seconds, self._head)

    async def _ask(self, notes: Sequence[str], compaction: Compaction | None) -> ModelOutcome | None:
        """Make one model call. None means that the conversation has been changed, and is to be sent again."""
        turn = self._turn()
        entry = self._context.run.replayer.entries.get(self._context.upcoming)
        try:
            if compaction:
                step = await self._compactor.compact(compaction, turn.seconds)
            else:
                self._compactor.notes += notes
                step = await self._talk.send(self._context, notes, turn.seconds)
        except ContextFull:
            self._compactor.hear_refusal(compaction, entry.request.event if entry and entry.outcome else None)
            if not self._recorded_call() and not self._compactor.due():
                raise
            return None
        except ModelError as error:
            cause = re.sub(
                r"\S*[:/]\S+", "", error.cause
            )  # The model's name or address may hold those words.
            if compaction or not _ABOUT_IMAGES.search(cause) or not self._drop_images():
                raise
            return None
        self._head = turn.count(step).result
        self._seconds += turn.spent
        return None if compaction else step.outcome(ModelOutcome)

    def _drop_images(self) -> bool:
        """Take the images out of the unsent messages, so that a model without vision can go on. False if none."""
        unsent = self._talk.unsent
        self._talk.unsent = [
            replace(each, content=each.content + self._prompts.no_images, images=()) if each.images else each
            for each in unsent
        ]
        return self._talk.unsent != unsent

    async def _respond(self, reply: ModelOutcome) -> None:
        """Act on a reply, and add what the model is to be told."""
        text, calls, prompts = reply.message.content, list(reply.message.tool_calls), self._prompts
        in_text = None
        if self._text_mode:
            calls = textmode.calls(text, list(self._tools))
        elif prompts.runs_text_calls and not calls and (in_text := textcalls.find(text, self._talk.tools)):
            calls = in_text.calls
        elif self._invites_file and not calls and (call := self._file_in(text)):
            in_text = textcalls.TextCalls(calls := [call], len(text))
        is_whole = calls and (self._text_mode or in_text)  # A call in the text is found only if it is closed.
        is_cut = reply.stop == "length" and not is_whole
        self._cuts = self._cuts + 1 if is_cut else 0
        self._unreadable = self._unreadable + 1 if in_text and not calls and not is_cut else 0
        if is_cut:
            refusals = [
                Message("tool", prompts.cut_off, tool_call_id=call.id, is_error=True) for call in calls
            ]
            self._talk.add(*refusals or [Message("user", prompts.cut_off)])
        elif self._unreadable:
            self._talk.add(Message("user", prompts.unreadable_call))
        elif calls:
            results = await self._call_all(calls)
            self._reminder = prompts.reminder(calls[-1], results[-1], self._reminder) if in_text else ""
            self._invites_file = self._reminder == prompts.how_to_edit
            if self._text_mode:
                results = [textmode.results(results)]
            elif in_text:
                results = [textcalls.results(results, self._reminder)]
            self._talk.add(*results)
        elif not self._expected.is_typed and (objection := prompts.objection(self._reminder, text)):
            self._talk.add(Message("user", objection))
            self._reminder = ""
        else:
            self._reminder, self._invites_file = "", False
            try:
                self._result.append(self._expected.from_text(text))
            except InvalidValue as error:
                self._talk.add(Message("user", self._expected.complaint(error)))

    def _file_in(self, reply: str) -> ToolCall | None:
        earlier = "\n".join(
            message.content for message in reversed(self._talk.messages) if message.role != "system"
        )
        return codeblocks.write_call(reply, earlier, partial(actions.present_content, self._head))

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
            shown = await self._tools[call.name].run(turn, arguments)
            text, images = Illustrated(shown) if isinstance(shown, str) else shown
            return Message("tool", actions.shorten(text), tool_call_id=call.id, images=images)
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
