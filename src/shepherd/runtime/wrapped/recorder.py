"""Turning a wrapped agent's calls into effects. One procedure serves recorded exchanges and new ones."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import count

from msgspec.structs import replace

from shepherd.engine.run import Step
from shepherd.errors import Denied, LimitExceeded
from shepherd.models.prices import load_price_lists
from shepherd.models.wire import Json, parsed
from shepherd.runtime.conversation import check_limits
from shepherd.runtime.wrapped import splice
from shepherd.runtime.wrapped.console import AgentConsole
from shepherd.runtime.wrapped.effects import Effects
from shepherd.runtime.wrapped.exchange import ConversationMatcher, Exchange, is_reply, numbered
from shepherd.runtime.wrapped.gateway import MALFORMED, Call, Gateway
from shepherd.runtime.wrapped.recall import as_delivered, recall, tool_result
from shepherd.runtime.wrapped.recorded import RecordedCalls
from shepherd.runtime.wrapped.routing import ModelRouter, recorded_answer
from shepherd.runtime.wrapped.session_files import session_file_of
from shepherd.runtime.wrapped.splice import Splice
from shepherd.runtime.wrapped.subagents import is_from_subagent
from shepherd.runtime.wrapped.upstream import Answer
from shepherd.runtime.wrapped.ways import Way
from shepherd.sandbox.protocol import CommandEnded, Running
from shepherd.trace import events
from shepherd.trace.commits import State
from shepherd.trace.events import ModelIntent, Outcome, ToolIntent, WrapIntent
from shepherd.trace.info import Info
from shepherd.trace.messages import Message, ToolCall

_MOST_WITHHELD = 20
_HELD_BACK = (
    "Not run, because another call in the same reply was held back. Call it again if you still need it."
)


class Recorder:
    """Handles the gateway's requests for one run of the agent. With `reopening`, a note came after its end."""

    _running: Running
    _listener: socket.socket
    _revived: events.Restarted | None

    def __init__(
        self,
        step: Step[WrapIntent],
        recorded: RecordedCalls,
        console: AgentConsole,
        way: Way,
        task: str,
        *,
        reopening: bool,
    ) -> None:
        self._step, self._run, self._branch = step, step.run, step.run.branch
        self._recorded, self._console, self._way = recorded, console, way
        self._env = {"SHEPHERD_TASK": task, **console.variables, **way.env}
        self._reopening = reopening
        self._session_file = session_file_of(step.intent.command)
        self._conversations = ConversationMatcher()
        self._router = ModelRouter(step.context.options, self._branch, step.intent.command)
        self.gateway = Gateway(self._serve, self._branch.session.observer.warn, self._router.look_up)
        self.count = recorded.count
        self.is_live = not way.catches_up
        """Whether the sandbox has the head's files, and the network."""
        self.splice = None if way.rejoins else recorded.splice if way.is_restored else {}
        """None until an agent that starts from its session file is back in its main conversation."""
        self._is_splice_recorded = self.splice == recorded.splice
        self.problem = ""
        """Why the latest call failed, if it did."""
        self._turns, self._usage = recorded.turns, recorded.usage
        self._arriving = asyncio.Lock()
        self._failed: list[Exchange] = []
        self._effects = Effects(step)
        self._offers_tools = False
        self._under_way: set[Exchange] = set()
        self._as_restored = set(way.pending or ()) if way.is_restored else set()
        """The exchanges whose call the head has the files and the image of."""
        self._started = asyncio.Event()
        self._recalling: asyncio.Task[None] | None = None
        console.on_error = self.fail

    def fail(self, error: Exception) -> None:
        if not self.gateway.failure.done():
            self.gateway.failure.set_result(error)

    async def start(self, listener: socket.socket, running: Running, *, private: bool) -> Mapping[str, str]:
        self._running, self._listener = running, listener
        self._console.is_hidden = lambda: running.hides_input
        if self._way.pending is not None:  # This is done while the helper restores the agent.
            self._recalling = asyncio.create_task(self._recall(self._way.pending))
        return {**await self.gateway.start(listener, private=private), **self._env}

    async def _recall(self, pending: Collection[int]) -> None:
        await asyncio.sleep(0.001)
        for exchange in self._recorded.skip(pending):
            self._conversations.join(exchange, exchange.stored_keys)
            unfinished = [entry for entry in exchange.recorded if entry.outcome is None]
            ids = {entry.request.id: call.id for call, entry in recall(exchange)}
            self._effects.open |= {
                self._effects.resumed(entry): ids.get(entry.request.id, "") for entry in unfinished
            }
            self._offers_tools = self._offers_tools or bool(exchange.dialect.tools(exchange.items))

    def started(self, revived: events.Restarted | None) -> None:
        self._revived = revived
        if self.is_live and self.splice is not None:
            self._account()
        self._started.set()
        if not self._way.is_restored:  # The agent is starting, on another core.
            asyncio.get_running_loop().call_soon(load_price_lists)

    def _account(self) -> None:
        """This waits until the agent has caught up, so that one which diverges leaves its branch as it was."""
        if event := self._way.account(self._revived):
            self._run.commit(event)

    async def aclose(self) -> None:
        self._console.stirred()
        try:
            if self._recalling is not None:
                self._recalling.cancel()
            await self.gateway.close()
        finally:
            await self._router.close()

    def conclude(self, outcome: events.WrapOutcome, state: State | None) -> None:
        if typed := self._console.to_record()[0]:
            self._run.commit(typed)
        self._effects.conclude(outcome, state, self._turns)

    async def _serve(self, call: Call) -> None:
        await self._started.wait()
        if self._recalling is not None:
            await asyncio.shield(self._recalling)
        self._console.stirred()
        if self._way.rejoins and self.splice is None:
            self._rejoin(call, self._way.rejoins(call))
        if self.splice:
            splice.apply(self.splice, call)
        with suppress(CommandEnded):
            if (exchange := await self._exchange(call)) is not None:
                self._under_way.add(exchange)
                try:
                    await self._answer(exchange, call)
                finally:
                    self._under_way.discard(exchange)

    def _rejoin(self, call: Call, found: Splice | None) -> None:
        """If the agent is back in its main conversation, give up the effects that its subagents had under way."""
        if found is None:
            return
        self.splice = found
        self._account()
        stand_ins = call.dialect.messages(item for items in found.values() for item in items)
        self._effects.abort(but={each.tool_call_id for each in stand_ins if each.role == "tool"})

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
                self._account()

    async def _answer(self, exchange: Exchange, call: Call) -> None:
        has_tools = bool(exchange.dialect.tools(call.items))
        self._offers_tools |= has_tools
        is_addressed = has_tools and self._is_addressed(exchange, call)
        denials = 0
        for attempt in count():
            if attempt and not exchange.recorded:
                denials += 1
            if denials > _MOST_WITHHELD:
                raise LimitExceeded(
                    f"{_MOST_WITHHELD} replies in a row were denied, and the model keeps trying.",
                    hint="Resume with a note.",
                )
            answer = await self._ask(exchange, call, is_addressed, first=not attempt)
            self.problem = answer.problem
            if answer.problem:
                self._failed.append(exchange)
                await call.finish(answer.status, answer.headers, answer.data, cut=answer.broken)
                self._console.answered(exchange.number)
                return
            exchange.unheard = []
            calls = exchange.dialect.message(answer.response).tool_calls
            steps = [await self._propose(exchange, call, each) for each in calls]
            if not self._withholds(exchange, call, steps, is_addressed):
                break
            await self._hold_back(exchange, call, answer.response, calls, steps)
        await self._deliver(exchange, call, answer, steps)

    def _is_addressed(self, exchange: Exchange, call: Call) -> bool:
        """Whether notes are meant for this call. A subagent's, or one for a title, has them only if forked at."""
        if self._session_file is None or self._session_file.session_of(call):
            return True
        return exchange.arrival is not None and exchange.number == self._recorded.count - 1

    def _withholds(
        self, exchange: Exchange, call: Call, steps: list[Step[ToolIntent]], is_addressed: bool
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
            is_addressed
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
            self._effects.open.pop(step, None)
            results.append(tool_result(each, step.result.event))
        exchange.withhold(response, results)

    async def _deliver(
        self, exchange: Exchange, call: Call, answer: Answer, steps: list[Step[ToolIntent]]
    ) -> None:
        if exchange.number < self._recorded.count and self._recorded.is_current(exchange):
            await self._go_live(call)
        if call.gone and self.is_live:
            self._run.commit(events.Aborted(at=exchange.after), info={"undelivered": True})
            return
        intents = [(step.asked, step.intent) for step in steps]
        exchange.response = response = as_delivered(exchange, answer.response, intents)
        # An image can hold an agent before its answer or after it, but not in between.
        async with self._arriving:
            self._under_way.discard(exchange)
            if response is answer.response and (answer.data or call.relayed):
                await call.finish(answer.status, answer.headers, answer.data)
            else:
                await call.answer(response)
        self._console.answered(exchange.number)
        if not self._effects.open and not self._under_way:
            self._console.at_rest()

    async def _propose(self, exchange: Exchange, call: Call, asked: ToolCall) -> Step[ToolIntent]:
        """A tool call, which the interceptors see before the agent does."""
        if exchange.recorded:
            step = self._effects.resumed(exchange.recorded.popleft())
        else:
            await self._go_live(call)
            step = self._effects.begin(
                exchange, ToolIntent(asked.name, parsed(asked.arguments), "reversible")
            )
        if (
            step.ended is None
            and not call.relayed
            and (not step.resumed or self._recorded.is_current(exchange))
        ):
            await self._go_live(call)
            await self._run.review(step)
        if step.ended is None:
            self._effects.open[step] = asked.id
        return step

    async def _ask(self, exchange: Exchange, call: Call, is_addressed: bool, *, first: bool) -> Answer:
        """One model call. Recorded attempts that failed are passed over, unless the agent went on after them."""
        step: Step[ModelIntent] | None = None
        is_as_restored = exchange.number in self._as_restored
        self._as_restored.discard(exchange.number)
        while exchange.recorded:
            step = self._effects.resumed(entry := exchange.recorded.popleft())
            exchange.carry(step.asked, step.intent)
            is_given_up = not any(map(is_reply, exchange.recorded)) and exchange.number < self._recorded.last
            if is_reply(entry) or (is_given_up and step.ended and step.outcome(Outcome).error):
                return recorded_answer(step, call)
        await self._go_live(call)
        await self._run.ready(self._step.context)
        takes_notes = is_addressed or not first or not (self._offers_tools or self._session_file)
        if step and step.ended is None and takes_notes and self._branch.notes():
            step.finish(events.Aborted())
        if step is None or step.ended is not None:
            check_limits(self._step.context.options, self._turns, self._usage)
            look = first and not is_as_restored and self.splice is not None
            step = await self._arrive(exchange, call, takes_notes, look=look)
        self._effects.open[step] = ""
        carried = step.intent.messages

        async def act(step: Step[ModelIntent]) -> None:
            if step.intent.messages != carried:
                exchange.rewrite(step.intent.messages)
            step.value = await self._router.ask(step, exchange, call, relay=first and self._streams(call))

        await self._run.carry_out(step, act)
        answer: Answer = step.value or recorded_answer(step, call)
        del self._effects.open[step]
        self._usage += step.result.usage
        if not answer.problem:
            self._turns += 1
        return answer

    def _streams(self, call: Call) -> bool:
        """Whether a reply is passed on as it comes. An image cannot hold half a reply, so not if nobody watches it."""
        if self._session_file is None:
            return True
        is_alone = len(self._effects.open) == 1
        return bool(self._session_file.session_of(call)) and (is_alone or self._console.size is not None)

    def _notes(self, exchange: Exchange) -> list[str]:
        """Those that wait for a call, and those of failed calls that the agent has now made in another form."""
        lost = []
        for failed in self._failed:
            lost += [text for text in failed.unheard if not exchange.has_note(text)]
            failed.unheard = []
        return lost + self._branch.notes()

    async def _look(self) -> State:
        state = await self._running.snapshot(partial(self.gateway.connections.unanswered, self._listener))
        return replace(state, shell=self._branch.head.shell)

    async def _arrive(
        self, exchange: Exchange, call: Call, takes_notes: bool, *, look: bool
    ) -> Step[ModelIntent]:
        """Record the files, the results of the tool calls that the request reports, and its intent."""
        async with self._arriving:
            state, info, typed = None, Info(), None
            if exchange.number < 0:
                typed, info = self._console.to_record()
            if look:
                state = await self._look()
            if exchange.number < 0:
                exchange.number, self.count = self.count, self.count + 1
                info["request"] = exchange.stored()
            if look:
                pending = sorted(
                    each.number for each in (*self._under_way, *self._failed) if each.number >= 0
                )
                info |= {"snapshot": True, "pending": pending, "running": self._running.commands}
                if not self._is_splice_recorded:
                    info["splice"], self._is_splice_recorded = self.splice or {}, True
            self._effects.attach(state, info)
            if typed is not None:
                self._effects.record_input(exchange, typed)
            self._effects.record_results(exchange)
            notes = [Message("user", text) for text in self._notes(exchange)] if takes_notes else []
            intent = ModelIntent(
                self._router.name(call),
                exchange.after,
                (*exchange.unsent, *notes),
                () if exchange.after else exchange.dialect.tools(exchange.items),
                self._router.settings(call),
                len(notes),
                subagent=is_from_subagent(call),
            )
            step = self._effects.begin(exchange, intent)
            exchange.carry(step.asked, step.intent)
            return step
