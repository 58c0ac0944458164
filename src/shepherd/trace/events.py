"""The typed events. Commit ids hash them, so a new field needs a default, which is left out when encoded."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta, Struct, structs

from shepherd.trace.messages import ImageContent, Message, ToolSpec


class Failure(Struct, frozen=True, omit_defaults=True):
    """An exception as data. `types` holds `module:name` for its class and then its bases."""

    types: tuple[str, ...]
    message: str
    args: list[Any] | None = None
    attributes: dict[str, Any] = {}

    def __str__(self) -> str:
        return f"{self.types[0].rpartition(':')[2].rpartition('.')[2]}: {self.message}"


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """Something that happened. An intent and its outcome share `at`, their position in the task tree."""

    at: str = ""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return structs.replace(self, **changes)


class Outcome(Event, frozen=True, kw_only=True):
    """What came of an intent. With `error` set, the other fields mean nothing."""

    error: Failure | None = None


class Intent(Event, frozen=True, kw_only=True):
    """An action, recorded before it happens."""

    outcome: ClassVar[type[Outcome]]
    is_open_ended: ClassVar[bool] = False
    """Whether it can last as long as a whole run, so that a pause does not wait for it."""


class Imported(Event, frozen=True, tag="import"):
    """The first commit of a history: the project or `image` as it was found, less the paths in `skipped`."""

    skipped: tuple[str, ...] = ()
    image: str = ""


class Copied(Event, frozen=True, tag="copy"):
    """Files from outside the branch were put at this path."""

    path: str


class EnvSet(Event, frozen=True, tag="env"):
    """An existing branch was opened with new values for these variables."""

    names: tuple[str, ...]


class Detached(Event, frozen=True, tag="detach"):
    """A task forked its own scope. The tasks that were unfinished there do not belong to this branch."""


class Restarted(Event, frozen=True, tag="process.restart"):
    """These background processes were brought back before the command under way."""

    commands: tuple[str, ...]
    restored: tuple[str, ...] = ()
    """The commands that came back with their memory. The others started again."""
    notes: tuple[str, ...] = ()
    """A sentence on each process that did not come back exactly, with the reason."""


class Refused(Event, frozen=True, tag="network.refuse"):
    """A command tried to reach this HOST:PORT, which is not among the allowed hosts."""

    host: str


class Merge(Event, frozen=True, tag="merge"):
    """The second parent's changes came in. `marked` names the files that were left with conflicts to settle."""

    paths: tuple[str, ...] = ()
    marked: tuple[str, ...] = ()


class Injected(Event, frozen=True, tag="inject"):
    """A note for the agent's next turn."""

    text: str
    by: str = ""


class Decision(Struct, frozen=True, omit_defaults=True):
    """What one interceptor did: "deny" with a `reason`, or "rewrite" or "answer" with an `event`.

    The `reason` of a rewrite is its note.
    """

    by: str
    action: str
    reason: str = ""
    event: AnyEvent | None = None


class Intercepted(Event, frozen=True, tag="intercept"):
    """The interventions on the intent at this position, in the order in which they were made."""

    decisions: tuple[Decision, ...]

    @property
    def prevents(self) -> bool:
        """Whether the effect was denied or answered, and so did not happen."""
        return self.decisions[-1].action != "rewrite"

    @property
    def rewritten(self) -> AnyEvent | None:
        return next((each.event for each in reversed(self.decisions) if each.action == "rewrite"), None)


class Observed(Event, frozen=True, tag="value"):
    """A body looked at the clock, a random seed or another scope."""

    name: str
    scope: str = ""
    value: Any = None


class Aborted(Outcome, frozen=True, tag="abort"):
    """An effect was cancelled (no `error`) or interrupted, and the body carried on without it."""


class TaskEnd(Outcome, frozen=True, tag="task.end"):
    result: Any = None


class TaskStart(Intent, frozen=True, tag="task.start"):
    outcome = TaskEnd
    name: str
    args: dict[str, Any] = {}
    options: dict[str, Any] = {}


class Printed:
    """The output of a program. In the text, a byte that is not UTF-8 is U+FFFD; the exact bytes are kept beside it."""

    __slots__ = ()
    stdout: str
    stderr: str
    raw_stdout: bytes | None
    raw_stderr: bytes | None
    """None where the text is exact."""

    @staticmethod
    def fields(stdout: bytes, stderr: bytes) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, data in (("stdout", stdout), ("stderr", stderr)):
            found[name] = text = data.decode(errors="replace")
            found[f"raw_{name}"] = None if text.encode() == data else data
        return found

    @property
    def stdout_bytes(self) -> bytes:
        return self.raw_stdout or self.stdout.encode(errors="surrogateescape")

    @property
    def stderr_bytes(self) -> bytes:
        return self.raw_stderr or self.stderr.encode(errors="surrogateescape")


class ShellOutcome(Printed, Outcome, frozen=True, tag="shell.outcome"):
    """A finished command. `skipped` names what it left behind that a tree cannot hold, such as a socket."""

    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    skipped: tuple[str, ...] = ()
    raw_stdout: bytes | None = None
    raw_stderr: bytes | None = None


class ShellIntent(Intent, frozen=True, tag="shell.intent"):
    """With a `user`, it runs in a shell apart: one that starts afresh, and leaves the scope's own as it is."""

    outcome = ShellOutcome
    command: str
    timeout: float | None = 600.0
    user: str | None = None


class ReadOutcome(Outcome, frozen=True, tag="read.outcome"):
    """The content is in the store under `blob`."""

    blob: str = ""
    size: int = 0


class ReadIntent(Intent, frozen=True, tag="read.intent"):
    outcome = ReadOutcome
    path: str


class WriteOutcome(Outcome, frozen=True, tag="write.outcome"):
    pass


class WriteIntent(Intent, frozen=True, tag="write.intent"):
    outcome = WriteOutcome
    path: str
    data: bytes


class EditOutcome(Outcome, frozen=True, tag="edit.outcome"):
    """`line` is where the first replacement begins."""

    line: int = 0
    replaced: int = 0


class EditIntent(Intent, frozen=True, tag="edit.intent"):
    """Replace `old`, which must occur once unless `every` is set."""

    outcome = EditOutcome
    path: str
    old: str
    new: str
    every: bool = False


class ModelOutcome(Outcome, frozen=True, tag="model.outcome"):
    """`stop` is empty for a complete reply, else "length" or "refusal", or with an error "cut"."""

    message: Message = Message("assistant")
    stop: str = ""


class Compaction(Struct, frozen=True):
    """Why a conversation is summarised: it has about `tokens`, and the context is taken to hold `window`."""

    tokens: Annotated[int, Meta(gt=0)]
    window: int


class ModelIntent(Intent, frozen=True, tag="model.intent"):
    """A model call that continues the call at position `after`, so it holds only the messages since.

    `tools` is given in a conversation's first call and holds for the rest. The last `notes` of the
    messages were injected. With `compaction`, the call is no turn of the agent: it asks for the summary
    from which the agent's conversation starts again. `subagent` is set if a wrapped agent marked the call as
    a subagent's.
    """

    outcome = ModelOutcome
    model: str = ""
    after: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    settings: dict[str, Any] = {}
    notes: int = 0
    compaction: Compaction | None = None
    subagent: bool = False


class ToolOutcome(Outcome, frozen=True, tag="tool.outcome"):
    result: Any = None
    images: tuple[ImageContent, ...] = ()


class ToolIntent(Intent, frozen=True, tag="tool.intent"):
    outcome = ToolOutcome
    name: str
    args: dict[str, Any] = {}
    tier: str = "irreversible"


class WrapOutcome(Printed, Outcome, frozen=True, tag="wrap.outcome"):
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    raw_stdout: bytes | None = None
    raw_stderr: bytes | None = None


class WrapIntent(Intent, frozen=True, tag="wrap.intent"):
    """Run a program that is an agent. Its calls lie under this position; `model` answers them, if there is one."""

    outcome = WrapOutcome
    is_open_ended = True
    command: str
    model: str = ""


class Typed(Event, frozen=True, tag="wrap.input"):
    """What the user typed, or piped, into a wrapped agent since its last model call."""

    text: str


class SleepOutcome(Outcome, frozen=True, tag="sleep.outcome"):
    pass


class SleepIntent(Intent, frozen=True, tag="sleep.intent"):
    outcome = SleepOutcome
    is_open_ended = True
    seconds: float


class ScopeOutcome(Outcome, frozen=True, tag="scope.outcome"):
    """`head` is the commit at which the operation left the other scope."""

    head: str = ""
    result: Any = None


class ScopeIntent(Intent, frozen=True, tag="scope.intent"):
    """A task's operation on a scope, which it names by a positional handle."""

    outcome = ScopeOutcome
    is_open_ended = True
    op: str
    scope: str = ""
    args: dict[str, Any] = {}
    version: str = ""
    """For a task that it starts: a digest of the code, a slash and the model. For a fork: the model."""


AnyEvent = (
    Imported
    | Copied
    | EnvSet
    | Detached
    | Restarted
    | Refused
    | Merge
    | Injected
    | Intercepted
    | Observed
    | Aborted
    | TaskStart
    | TaskEnd
    | ShellIntent
    | ShellOutcome
    | ReadIntent
    | ReadOutcome
    | WriteIntent
    | WriteOutcome
    | EditIntent
    | EditOutcome
    | ModelIntent
    | ModelOutcome
    | ToolIntent
    | ToolOutcome
    | WrapIntent
    | WrapOutcome
    | Typed
    | SleepIntent
    | SleepOutcome
    | ScopeIntent
    | ScopeOutcome
)


def images_of(event: Event | None) -> list[ImageContent]:
    """The images in an event's messages, or in a tool's result."""
    if isinstance(event, ModelIntent):
        return [image for message in event.messages for image in message.images]
    if isinstance(event, ModelOutcome):
        return list(event.message.images)
    if isinstance(event, ToolOutcome):
        return list(event.images)
    if isinstance(event, Intercepted):
        return [image for decision in event.decisions for image in images_of(decision.event)]
    return []


def blobs_of(event: Event) -> list[tuple[bytes, int]]:
    """The id and size of each file in the store that an event refers to."""
    if isinstance(event, ReadOutcome):
        return [(bytes.fromhex(event.blob), event.size)] if event.blob else []
    return [(bytes.fromhex(image.blob), image.size) for image in images_of(event)]
