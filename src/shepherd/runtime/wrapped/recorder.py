"""Turning a wrapped agent's calls into effects. One procedure serves recorded exchanges and new ones."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Mapping
from copy import deepcopy
from itertools import count
from typing import Any

from msgspec.structs import replace

from shepherd.engine import failures
from shepherd.engine.journal import Entry
from shepherd.engine.run import AnIntent, Step
from shepherd.errors import Denied, LimitExceeded
from shepherd.models.wire import Json, parsed
from shepherd.runtime.agent.actions import as_text
from shepherd.runtime.conversation import check_limits, notes_of
from shepherd.runtime.wrapped.exchange import ConversationMatcher, Exchange, is_reply, numbered
from shepherd.runtime.wrapped.gateway import MALFORMED, Call, Gateway
from shepherd.runtime.wrapped.recorded import RecordedCalls
from shepherd.runtime.wrapped.routing import ModelRouter, recorded_answer
from shepherd.runtime.wrapped.upstream import Answer
from shepherd.sandbox.protocol import CommandEnded, Running
from shepherd.trace import events
from shepherd.trace.commits import State
from shepherd.trace.events import ModelIntent, Outcome, ToolIntent, WrapIntent
from shepherd.trace.info import Info
from shepherd.trace.messages import Message, ToolCall

_MOST_WITHHELD = 20
_UNREPORTED = "[It ran, and its output was not kept.]"
_HELD_BACK = (
    "Not run, because another call in the same reply was held back. Call it again if you still need it."
)


class Recorder:
    """Handles the gateway's requests for one run of the agent. With `reopening`, a note came after its end."""

    _running: Running

    def __init__(
        self, step: Step[WrapIntent], recorded: RecordedCalls, env: Mapping[str, str], *, reopening: bool
    ) -> None:
        self._step, self._run, self._branch = step, step.run, step.run.branch
        self._recorded = recorded
        self._env = env
        self._reopening = reopening
        self._conversations = ConversationMatcher()
        self._router = ModelRouter(step.context.options, self._branch)
        self.gateway = Gateway(self._serve, self._branch.session.observer.warn)
        self.count = recorded.count
        self.is_live = recorded.first_files() is None
        """Whether the sandbox has the head's files, and the network."""
        self.problem = ""
        """Why the latest call failed, if it did."""
        self._turns, self._usage = recorded.turns, recorded.usage
        self._arriving = asyncio.Lock()
        self._failed: list[Exchange] = []
        self._open: dict[Step[Any], str] = {}
        """The effects without an outcome, and for a tool call its id."""
        self._offers_tools = False

    async def start(self, listener: socket.socket, running: Running, *, private: bool) -> Mapping[str, str]:
        self._running = running
        return {**await self.gateway.start(listener, private=private), **self._env}

    async def aclose(self) -> None:
        try:
            await self.gateway.close()
        finally:
            await self._router.close()

    def conclude(self, outcome: events.WrapOutcome, state: State | None) -> None:
        """The agent has ended. If it failed, the calls that are open stay so, to be made again on resuming."""
        info: Info = {"snapshot": True} if state else {}
        for step in () if outcome.exit_code else self._open:
            is_tool = isinstance(step.intent, ToolIntent)
            step.finish(events.ToolOutcome() if is_tool else events.Aborted(), state, info)
            state, info = None, {}
        self._step.finish(outcome, state, {**info, "replies": self._turns})

    async def _serve(self, call: Call) -> None:
        try:
            if (exchange := await self._exchange(call)) is not None:
                await self._answer(exchange, call)
        except CommandEnded:
            return

    async def _exchange(self, call: Call) -> Exchange | None:
        """The exchange that the request belongs to: one that failed, one in the record, or a new one."""
        keys = numbered(call.keys)
        for each in self._failed:
            if (each.keys, each.dialect, each.parameters) == (keys, call.dialect, call.parameters):
                self._failed.remove(each)
                return each
        try:
            exchange = self._recorded.match(call)
            if exchange is None:
                await self._recorded.wait(call)
                exchange = Exchange(-1, call.dialect, list(call.items), call.parameters)
            exchange.parameters = call.parameters
            self._conversations.join(exchange, call.keys)
        except MALFORMED as error:
            refusal = Answer.refusal(
                400, f"A message is not in this API's format ({type(error).__name__}: {error})."
            )
            await call.finish(refusal.status, refusal.headers, refusal.data)
            return None
        if exchange.arrival is not None:
            async with self._arriving:
                if not self.is_live and (files := self._recorded.files(exchange)):
                    await self._running.restore(files)
            if exchange.number == self._recorded.last:
                self._recorded.reached.set()
        return exchange

    async def _go_live(self, call: Call) -> None:
        await self._recorded.wait(call)
        async with self._arriving:
            if not self.is_live:
                await self._running.restore(self._recorded.last_files(self._branch.store.graph.trees))
                self._running.connect()
                self.is_live = True

    async def _answer(self, exchange: Exchange, call: Call) -> None:
        has_tools = bool(exchange.dialect.tools(call.items))
        self._offers_tools |= has_tools
        denials = 0
        for attempt in count():
            if attempt and not exchange.recorded:
                denials += 1
            if denials > _MOST_WITHHELD:
                raise LimitExceeded(
                    f"{_MOST_WITHHELD} replies in a row were denied, and the model keeps trying.",
                    hint="Resume with a note.",
                )
            answer = await self._ask(exchange, call, has_tools, first=not attempt)
            self.problem = answer.problem
            if answer.problem:
                self._failed.append(exchange)
                await call.finish(answer.status, answer.headers, answer.data, cut=answer.broken)
                return
            calls = exchange.dialect.message(answer.response).tool_calls
            steps = [await self._propose(exchange, call, each) for each in calls]
            if not self._withholds(exchange, call, steps, has_tools):
                break
            await self._hold_back(exchange, call, answer.response, calls, steps)
        await self._deliver(exchange, call, answer, steps)

    def _withholds(
        self, exchange: Exchange, call: Call, steps: list[Step[ToolIntent]], has_tools: bool
    ) -> bool:
        """Whether the model is to be asked again before the agent hears anything."""
        if call.relayed:
            return False
        if exchange.recorded or any(step.decided and step.decided.prevents for step in steps):
            return True
        if self._reopening and exchange.number == self._recorded.last:
            self._reopening = False
            return True
        is_final = (
            has_tools
            and not steps
            and (exchange.number >= self._recorded.count or self._recorded.is_current(exchange))
        )
        return is_final and bool(self._branch.notes())

    async def _hold_back(
        self,
        exchange: Exchange,
        call: Call,
        response: Json,
        calls: tuple[ToolCall, ...],
        steps: list[Step[ToolIntent]],
    ) -> None:
        results = []
        for each, step in zip(calls, steps, strict=True):
            if step.ended is None:
                await self._go_live(call)
                step.fail(Denied(_HELD_BACK))
            self._open.pop(step, None)
            outcome = step.outcome(Outcome)
            error, result = outcome.error, getattr(outcome, "result", None)
            text = str(error) if error else _UNREPORTED if result is None else as_text(result)
            results.append(Message("tool", text, tool_call_id=each.id, is_error=error is not None))
        exchange.withhold(response, results)

    async def _deliver(
        self, exchange: Exchange, call: Call, answer: Answer, steps: list[Step[ToolIntent]]
    ) -> None:
        if exchange.number < self._recorded.count and self._recorded.is_current(exchange):
            await self._go_live(call)
        if call.gone and self.is_live:
            self._run.commit(events.Aborted(at=exchange.after), info={"undelivered": True})
            return
        response = answer.response
        for number, step in enumerate(steps):
            if step.intent != step.asked:
                response = deepcopy(response)
                exchange.dialect.set_arguments(response, number, step.intent.args)
        exchange.response = response
        if response is answer.response and (answer.data or call.relayed):
            await call.finish(answer.status, answer.headers, answer.data)
        else:
            await call.answer(response)

    def _begin(
        self, exchange: Exchange, intent: AnIntent, state: State | None = None, info: Info | None = None
    ) -> Step[AnIntent]:
        position = f"{self._step.at}.{exchange.number}.{exchange.effects}"
        exchange.effects += 1
        return self._run.begin(self._step.context, intent.replace(at=position), state, info)

    def _resumed(self, entry: Entry) -> Step[Any]:
        step = Step[Any](self._step.context, entry, resumed=True)
        step.ended = entry.outcome
        return step

    async def _propose(self, exchange: Exchange, call: Call, asked: ToolCall) -> Step[ToolIntent]:
        """A tool call, which the interceptors see before the agent does."""
        if exchange.recorded:
            step = self._resumed(exchange.recorded.popleft())
        else:
            await self._go_live(call)
            step = self._begin(exchange, ToolIntent(asked.name, parsed(asked.arguments), "reversible"))
        if (
            step.ended is None
            and not call.relayed
            and (not step.resumed or self._recorded.is_current(exchange))
        ):
            await self._go_live(call)
            await self._run.review(step)
        if step.ended is None:
            self._open[step] = asked.id
        return step

    async def _ask(self, exchange: Exchange, call: Call, has_tools: bool, *, first: bool) -> Answer:
        """One model call. Recorded attempts that failed are passed over, unless the agent went on after them."""
        step: Step[ModelIntent] | None = None
        while exchange.recorded:
            step = self._resumed(entry := exchange.recorded.popleft())
            self._carry(exchange, step)
            is_given_up = not any(map(is_reply, exchange.recorded)) and exchange.number < self._recorded.last
            if is_reply(entry) or (is_given_up and step.ended and step.outcome(Outcome).error):
                return recorded_answer(step, call)
        await self._go_live(call)
        await self._run.ready(self._step.context)
        # A call on the side, as for a title, would waste the notes.
        takes_notes = has_tools or not (self._offers_tools and first)
        if step and step.ended is None and takes_notes and self._branch.notes():
            step.finish(events.Aborted())
        if step is None or step.ended is not None:
            check_limits(self._step.context.options, self._turns, self._usage)
            step = await self._arrive(exchange, call, takes_notes, look=first)
        self._open[step] = ""
        carried = step.intent.messages

        async def act(step: Step[ModelIntent]) -> None:
            if step.intent.messages != carried:
                exchange.rewrite(step.intent.messages)
            step.value = await self._router.ask(step, exchange, call, relay=first)

        await self._run.carry_out(step, act)
        answer: Answer = step.value or recorded_answer(step, call)
        del self._open[step]
        self._usage += step.result.usage
        if not answer.problem:
            self._turns += 1
        return answer

    def _carry(self, exchange: Exchange, step: Step[ModelIntent]) -> None:
        """Bring the upstream form up to a model intent."""
        asked = step.asked
        notes = [Message("user", text) for text in notes_of(asked)]
        exchange.append(exchange.dialect.items(notes), notes)
        exchange.sent(step.at)
        if step.intent.messages != asked.messages:
            exchange.rewrite(step.intent.messages)

    async def _arrive(
        self, exchange: Exchange, call: Call, takes_notes: bool, *, look: bool
    ) -> Step[ModelIntent]:
        """Record the files, the results of the tool calls that the request reports, and its intent."""
        async with self._arriving:
            state, info = None, Info()
            if look:
                state = replace(await self._running.snapshot(), shell=self._branch.head.shell)
                info = {"snapshot": True}
            if exchange.number < 0:
                exchange.number, self.count = self.count, self.count + 1
                info["request"] = exchange.stored()
            results = {each.tool_call_id: each for each in exchange.fresh if each.role == "tool"}
            for step, id in list(self._open.items()):
                if isinstance(step.intent, ToolIntent) and (result := results.pop(id, None)):
                    error = failures.describe(RuntimeError(result.content)) if result.is_error else None
                    step.finish(
                        events.ToolOutcome(None if error else result.content, error=error), state, info
                    )
                    state, info = None, {}
                    del self._open[step]
            notes = [Message("user", text) for text in self._branch.notes()] if takes_notes else []
            intent = ModelIntent(
                self._router.name(call),
                exchange.after,
                (*exchange.unsent, *notes),
                () if exchange.after else exchange.dialect.tools(exchange.items),
                self._router.settings(call),
                len(notes),
            )
            self._carry(exchange, step := self._begin(exchange, intent, state, info))
            return step
