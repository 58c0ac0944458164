"""Compaction: a conversation that nearly fills the model's context is replaced by a summary of it.

The summary comes from a model call of its own, whose intent has a `Compaction`. Whether to compact is decided only
live, and a replay follows the record. What is sent depends on that record and the conversation alone, so the texts
and shares here are part of recorded runs, as those in `prompts` are.
"""

from __future__ import annotations

from collections.abc import Sequence

from shepherd.engine.run import Step, TaskContext
from shepherd.models import registry
from shepherd.models.windows import context_window
from shepherd.presentation.text import shortened
from shepherd.runtime.conversation import Conversation
from shepherd.trace import codec
from shepherd.trace.events import Compaction, Event, ModelIntent, ModelOutcome
from shepherd.trace.messages import Message

_CHARACTERS_PER_TOKEN = 4
_IMAGE_CHARACTERS = 6000
_MESSAGE_CHARACTERS = 20
"""The markup around each message and each tool call."""
_MIN_ROOM = 2400
"""With room for fewer characters than this, a summary would free too little."""
_MIN_ENTRY = 200

# Shares of the room, which is what the context has left after the system prompt, the tools and the task.
_FULL = 0.75
_TRANSCRIPT, _TASK = 0.55, 0.1
_SUMMARY, _LATEST, _NOTES = 0.15, 0.3, 0.1
_MAX_TRANSCRIPT, _MAX_SUMMARY, _MAX_LATEST = 300_000, 16_000, 40_000

_SYSTEM = "You summarise a software agent's work, so that it can go on after its conversation is cleared."
_REQUEST = """\
Write a summary from which the agent can carry on, in at most {words} words of plain text. Say what is done, which \
files were changed, what was learnt, what failed, and what is left to do. Keep exact names, paths and commands, and \
whatever still matters from an earlier summary."""
_CARRY_ON = """\
The conversation so far was too long for your context, so it was replaced by the above. Carry on from there. \
Ask for a long output in parts."""


def _characters(messages: Sequence[Message]) -> int:
    return sum(
        len(message.content)
        + sum(len(call.name) + len(call.arguments) + _MESSAGE_CHARACTERS for call in message.tool_calls)
        + len(message.images) * _IMAGE_CHARACTERS
        + _MESSAGE_CHARACTERS
        for message in messages
    )


def _entry(message: Message) -> str:
    label = {"assistant": "agent", "tool": "result"}.get(message.role, message.role)
    calls = (f"(called {call.name} with {call.arguments})" for call in message.tool_calls)
    return " ".join(filter(None, [f"[{label}]", message.content, *calls]))


def _transcript(messages: Sequence[Message], limit: int) -> str:
    """The messages as text of about `limit` characters at most. The longest ones are cut first."""
    entries = [_entry(message) for message in messages]
    left, cap = limit, limit
    for number, length in enumerate(sorted(map(len, entries))):
        cap = left // (len(entries) - number)
        if length > cap:
            break
        left -= length
    return shortened("\n".join(shortened(entry, max(cap, _MIN_ENTRY)) for entry in entries), limit)


def _latest(messages: Sequence[Message], limit: int) -> Sequence[Message]:
    """The last turn, and as many whole turns before it as fit."""
    starts = [number for number, message in enumerate(messages) if message.role == "assistant"] or [0]
    start = starts.pop()
    while starts and _characters(messages[starts[-1] :]) <= limit:
        start = starts.pop()
    return messages[start:]


def _tagged(**parts: str) -> list[str]:
    return [f"<{name}>\n{text}\n</{name}>" for name, text in parts.items() if text]


class Compactor:
    """Watches one agent's conversation. `opening` is its first messages, of which the last is the task."""

    def __init__(self, context: TaskContext, talk: Conversation, opening: Sequence[Message]) -> None:
        self.notes: list[str] = []
        """The injected notes that have been sent. They outlast a compaction word for word, as far as they fit."""
        self._context = context
        self._talk = talk
        self._opening = opening
        self._tools = len(codec.encode(talk.tools))
        self._summary = ""
        self._latest: Sequence[Message] = ()
        self._refused: dict[str, int] = {}
        """By model, the fewest tokens that it has refused."""

    def tokens(self) -> int:
        """The size of the next request: by the provider's last count, or by its length if that says more."""
        talk = self._talk
        counted = talk.counted_tokens + _characters(talk.unsent) // _CHARACTERS_PER_TOKEN
        return max(counted, (self._tools + _characters(talk.messages)) // _CHARACTERS_PER_TOKEN)

    def hear_refusal(self, plan: Compaction | None, replayed: Event | None) -> None:
        """The model's context was too small for the conversation, or for the summary call of `plan`.

        `replayed` is the call, if its refusal comes from the record. A `context_window` overrules such a refusal,
        since the server may have been given a larger context by now.
        """
        model = registry.name_of(self._talk.model(self._context))
        if isinstance(replayed, ModelIntent):
            if self._context.options.get("context_window"):
                return
            model = replayed.model
        tokens = plan.window * 2 // 3 if plan else self.tokens()
        self._refused[model] = min(tokens, self._refused.get(model, tokens))

    def due(self) -> Compaction | None:
        """The compaction to make before the next request, if one is needed and can help."""
        model = self._talk.model(self._context)
        stated = self._context.options.get("context_window") or context_window(model)
        window = min(filter(None, (stated, self._refused.get(registry.name_of(model)))), default=None)
        if window is None:
            return None
        plan = Compaction(self.tokens(), window)
        room, used = self._room(plan), _characters(self._talk.messages) - _characters(self._opening)
        return plan if room >= _MIN_ROOM and used > _FULL * room else None

    def _room(self, plan: Compaction) -> int:
        """In characters, at the rate at which this conversation's characters have made tokens."""
        whole = self._tools + _characters(self._talk.messages)
        return whole * plan.window // plan.tokens - self._tools - _characters(self._opening)

    async def compact(self, plan: Compaction, seconds: float | None) -> Step[ModelIntent]:
        """Have the summary written, and start the conversation again from it."""
        room, (*start, task) = self._room(plan), self._opening
        steps = self._talk.messages[len(self._opening) :] or self._latest
        limit = min(int(room * _SUMMARY), _MAX_SUMMARY)
        evidence = _tagged(
            task=shortened("\n\n".join([task.content, *self.notes]), int(room * _TASK)),
            earlier_summary=shortened(self._summary, limit),
            transcript=_transcript(steps, min(int(room * _TRANSCRIPT), _MAX_TRANSCRIPT)),
        )
        request = "\n\n".join([*evidence, _REQUEST.format(words=limit // 8)])
        aside = Conversation(self._context.options)
        aside.add(Message("system", _SYSTEM), Message("user", request))
        step = await aside.send(self._context, seconds=seconds, compaction=plan)
        self._talk.usage += aside.usage
        reply = step.outcome(ModelOutcome)
        summary = "" if reply.stop == "refusal" else reply.message.content.strip()
        # A model that gives no summary does not end the run: the steps themselves, cut short, have to do.
        self._summary = shortened(summary or f"{self._summary}\n{_transcript(steps, limit)}".strip(), limit)

        # The latest turns come as text, since providers tie a reply's reasoning to the messages that led to it.
        limit = min(int(room * _LATEST), _MAX_LATEST)
        self._latest = _latest(steps, limit)
        images = [image for message in self._latest for image in message.images]
        images = images[max(len(images) - (limit - _MIN_ENTRY) // _IMAGE_CHARACTERS, 0) :]
        kept = _tagged(
            later_messages_from_the_user=shortened("\n\n".join(self.notes), int(room * _NOTES)),
            summary_of_your_work=self._summary,
            your_latest_steps=_transcript(self._latest, limit - len(images) * _IMAGE_CHARACTERS),
        )
        text = "\n\n".join([task.content, *kept, _CARRY_ON])
        self._talk.restart(*start, Message("user", text, images=tuple(images)))
        return step
