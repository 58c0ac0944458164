"""Model calls. Each call of a conversation records just the messages since the last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from shepherd.engine import failures
from shepherd.engine.matchers import conversation_key
from shepherd.engine.options import Options, checked_extra
from shepherd.engine.run import Step, TaskContext
from shepherd.errors import InvalidValue, LimitExceeded, ModelError
from shepherd.models import registry
from shepherd.models.caching import family_key
from shepherd.models.prices import priced
from shepherd.models.protocol import Model, Request
from shepherd.models.registry import ModelLike
from shepherd.models.scripted import as_reply
from shepherd.trace import history
from shepherd.trace.events import Compaction, ModelIntent, ModelOutcome
from shepherd.trace.messages import Message, ToolSpec, Usage
from shepherd.workspace.branch import LiveBranch

SETTINGS = ("temperature", "seed", "max_output_tokens", "effort", "extra")
Through = Callable[[Model], Model]


class Conversation:
    def __init__(
        self, options: Options, tools: Sequence[ToolSpec] = (), through: Through = lambda model: model
    ) -> None:
        self.usage = Usage()
        self.tools = tuple(tools)
        self.unsent: list[Message] = []
        self.counted_tokens = 0
        """The provider's count of the latest request and its reply."""
        self._options = options
        self._through = through
        self._sent: list[Message] = []
        self._sent_tools = self.tools
        self._after = ""
        self.settings_changed = False
        """Whether the latest call was made under other settings than the next will be, as after a resume."""

    @property
    def messages(self) -> list[Message]:
        return [*self._sent, *self.unsent]

    def add(self, *messages: Message) -> None:
        self.unsent += messages

    def restart(self, *messages: Message) -> None:
        """Go on from these messages alone. The earlier ones stay in the trace."""
        self._sent, self.unsent, self._after, self.counted_tokens = [], list(messages), "", 0

    def model(self, context: TaskContext) -> ModelLike | None:
        return self._options.get("model") or context.run.branch.policy.model

    async def send(
        self,
        context: TaskContext,
        notes: Sequence[str] = (),
        seconds: float | None = None,
        compaction: Compaction | None = None,
    ) -> Step[ModelIntent]:
        """If the call fails, its messages and notes stay unsent."""
        model = self.model(context)
        self.add(*(Message("user", note) for note in notes))
        settings = settings_of(self._options, context.run.branch)
        intent = ModelIntent(
            registry.name_of(model),
            self._after,
            tuple(self.unsent),
            () if self._after else self.tools,
            settings,
            len(notes),
            compaction,
        )
        act = partial(complete, model, intent.settings, self._sent, self._sent_tools, through=self._through)
        step = await context.run.perform(context, intent, act, seconds=seconds)
        self._sent_tools = self._sent_tools if self._after else step.intent.tools
        self._sent += (*step.intent.messages, step.outcome(ModelOutcome).message)
        self.unsent, self._after = [], step.at
        usage = step.result.usage
        self.usage += usage
        self.counted_tokens = usage.total_tokens
        self.settings_changed = step.result.info.get("settings", step.asked.settings) != settings
        return step


def settings_of(options: Options, branch: LiveBranch) -> dict[str, Any]:
    """What a model call gets of a task's options, and of its scope's."""
    chosen = {**branch.policy.options, **options}
    return {name: chosen[name] for name in sorted(chosen) if name in SETTINGS}


def notes_of(intent: ModelIntent) -> list[str]:
    return [message.content for message in intent.messages[len(intent.messages) - intent.notes :]]


async def upcoming_notes(context: TaskContext) -> tuple[list[str], bool]:
    """The injected notes that the context's next request is to carry, and whether its next effect is in the record."""
    run = context.run
    entries = run.replayer.entries
    if entry := entries.get(context.upcoming):
        return notes_of(entry.request.event) if isinstance(entry.request.event, ModelIntent) else [], True
    if (own := entries.get(context.position)) and own.outcome:  # It ended here, without another request.
        return [], False
    await run.ready(context)
    return list(run.branch.notes()), False


def check_limits(options: Options, turns: int, usage: Usage) -> None:
    """Raise if an agent that has come this far may make no other call."""
    if (most := options.get("max_turns")) and turns >= most:
        raise LimitExceeded(
            f"The task has used up its {turns} turns.", hint="Resume it with a higher max_turns."
        )
    if (most := options.get("max_tokens")) and usage.total_tokens >= most:
        raise LimitExceeded(
            f"The task has used {usage.total_tokens} of its {most} tokens.",
            hint="Resume it with a higher max_tokens.",
        )


async def emit(context: TaskContext, intent: ModelIntent) -> Step[ModelIntent]:
    """Perform a model intent that was made elsewhere. The task's options fill in the model and settings it lacks."""
    branch = context.run.branch
    earlier, tools = history.conversation(branch.log(), intent.after) if intent.after else ([], ())
    if intent.after and not earlier:
        raise InvalidValue(
            f"This branch has no model call at {intent.after} to continue.", hint="Leave out `after`."
        )
    model = context.options.get("model") or branch.policy.model
    if intent.model not in ("", registry.name_of(model)):
        model = intent.model
    settings = {**settings_of(context.options, branch), **intent.settings}
    intent = intent.replace(model=registry.name_of(model), settings=settings)
    return await context.run.perform(context, intent, partial(complete, model, settings, earlier, tools))


async def complete(
    model: ModelLike | None,
    settings: dict[str, Any],
    earlier: list[Message],
    tools: tuple[ToolSpec, ...],
    step: Step[ModelIntent],
    through: Through = lambda model: model,
) -> None:
    """`model` and `settings` are those in force, which a resumed run may have changed since the intent.

    `through` gives what is asked in the model's place.
    """
    branch, intent, asked = step.branch, step.intent, step.asked
    if intent.model != asked.model:  # An interceptor chose another.
        model = intent.model
    changed = (
        {} if settings == intent.settings or intent.settings != asked.settings else {"settings": settings}
    )
    settings = changed.get("settings", intent.settings)
    if unknown := settings.keys() - {*SETTINGS, "forced"}:
        raise InvalidValue(f"A model call has no setting {min(unknown)}.", hint=f"Use {', '.join(SETTINGS)}.")
    name, messages = registry.name_of(model), (*earlier, *intent.messages)
    tools = tools if intent.after else intent.tools
    if step.run.can_reuse and step.run.reuse(step, conversation_key(messages, conversation_key(tools))):
        return
    request = Request(
        messages,
        tools,
        cache_key=family_key(messages, tools),
        notes=intent.notes,
        on_text=partial(branch.session.observer.text, branch.name),
        on_notice=branch.session.observer.notice,
        on_outage=branch.note_outage,
        **{**settings, "extra": checked_extra(settings.get("extra", {}))},
    )
    with branch.policy.spending(name) as spent:
        try:
            reply = as_reply(await through(branch.session.models.get(model)).complete(request), request.turn)
            spent.append(usage := priced(name, replace(reply.usage, calls=1)))
            branch.outage = ""
        except Exception as error:
            raise failures.interrupting(error) from error.__cause__
    try:
        message = msgspec.convert(msgspec.to_builtins(reply.message), Message)
        info = msgspec.to_builtins({**reply.info, "usage": usage, "model": name, **changed})
    except (TypeError, msgspec.ValidationError) as error:
        raise ModelError(
            f"The reply of {name} cannot be recorded: {error}.", hint="Use JSON values in it."
        ) from None
    step.finish(ModelOutcome(replace(message, images=reply.message.images), reply.stop), info=info)
