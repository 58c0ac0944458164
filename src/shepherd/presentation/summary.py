"""An event, or what was spent, in one line of text. The text is not yet safe for a terminal.

A meta-agent's model reads these lines, so a recorded run would diverge if they changed.
"""

from __future__ import annotations

from shepherd.trace import codec, events
from shepherd.trace.events import Event
from shepherd.trace.messages import Usage

_TAIL = 1 << 20
"""An output's last line is looked for no further back than this."""


def _json(value: object) -> str:
    return codec.encode(value).decode()


def _argument(value: object) -> str:
    if isinstance(value, dict) and "$handle" in value:
        return str(value.get("ref") or value["$handle"]).rpartition(":")[2]
    return _json(value)


def call(name: str, args: dict[str, object]) -> str:
    return f"{name}({', '.join(f'{key}={_argument(value)}' for key, value in args.items())})"


def summary(event: Event) -> str:
    if isinstance(event, events.Outcome) and event.error:
        return str(event.error)
    match event:
        case events.Imported(skipped=skipped, image=image):
            what = f"the image {image}" if image else "the project"
            return what + (f", without {', '.join(skipped)}" if skipped else "")
        case events.Copied():
            return event.path
        case events.EnvSet(names=names):
            return ", ".join(names)
        case events.Detached():
            return "forked from inside a task"
        case events.Restarted():
            again = [command for command in event.commands if command not in event.restored]
            parts = [
                f"{how}: {'; '.join(each)}"
                for how, each in (("restored", event.restored), ("restarted", again))
                if each
            ]
            return " ".join([", ".join(parts), *(f"({note})" for note in event.notes)]).strip()
        case events.Refused():
            return f"{event.host} was refused"
        case events.Merge():
            return ", ".join(event.paths) + (f" (marked: {', '.join(event.marked)})" if event.marked else "")
        case events.Injected():
            return f"{event.by}: {event.text}"
        case events.Intercepted():
            return "; ".join(
                f"{each.action} by {each.by}: {summary(each.event) if each.event else each.reason}"
                for each in event.decisions
            )
        case events.Observed():
            return f"{event.name} = {_json(event.value)}"
        case events.Aborted():
            return "cancelled"
        case events.TaskStart() | events.ToolIntent():
            return call(event.name, event.args)
        case events.TaskEnd() | events.ToolOutcome():
            return _json(event.result)
        case events.ShellIntent() | events.WrapIntent():
            return f"$ {event.command}"
        case events.ShellOutcome():
            lines = (event.stdout[-_TAIL:] + event.stderr[-_TAIL:]).strip().splitlines()
            status = "timed out" if event.timed_out else f"exit {event.exit_code}"
            left_out = f" (not kept: {', '.join(event.skipped)})" if event.skipped else ""
            return status + left_out + (f": {lines[-1]}" if lines else "")
        case events.WrapOutcome():
            return f"exit {event.exit_code}"
        case events.Typed():
            return _json(event.text)
        case events.ReadIntent() | events.EditIntent():
            return event.path
        case events.WriteIntent():
            return f"{event.path} ({len(event.data)} bytes)"
        case events.ReadOutcome():
            return f"{event.size} bytes"
        case events.EditOutcome():
            return f"line {event.line}"
        case events.ModelIntent(compaction=events.Compaction(tokens=tokens)):
            return f"{event.model}: compacting a conversation of about {tokens:,} tokens"
        case events.ModelIntent():
            return event.model + (
                f": {event.messages[-1].content}" if event.messages and not event.after else ""
            )
        case events.ModelOutcome(message=message):
            calls = [f"{each.name} {each.arguments}" for each in message.tool_calls]
            return " ".join(filter(None, [event.stop and f"[{event.stop}]", message.content, *calls]))
        case events.SleepIntent():
            return f"{event.seconds:g} s"
        case events.ScopeIntent():
            return call(f"{event.scope}.{event.op}", event.args)
        case events.ScopeOutcome():
            return f"at {event.head[:10]}"
    return ""


def contrast(recorded: Event, instead: Event | None) -> str:
    """Two lines that show how a body's event differs from the recorded one."""
    texts = [f"{each.kind} {summary(each)}" if each else "nothing" for each in (recorded, instead)]
    if instead is not None and texts[0] == texts[1]:
        texts = [_json(recorded), _json(instead)]
    return contrasted(*texts)


def contrasted(*texts: str) -> str:
    """The same for a recorded text and a new one."""
    pairs = zip(*texts, strict=False)
    shared = next((n for n, (one, two) in enumerate(pairs) if one != two), min(map(len, texts)))
    start = shared - 60 if shared > 200 else 0
    before, after = (("..." if start else "") + text[start : start + 400] for text in texts)
    return f"  recorded: {before}\n  now:      {after}"


def cache_share(usage: Usage) -> str:
    return f"{usage.cached_tokens * 100 // usage.input_tokens}%" if usage.input_tokens else "-"


def cost(usage: Usage) -> str:
    return "-" if usage.cost is None else f"${usage.cost:.4f}"


def spending(usage: Usage) -> str:
    """Empty if no tokens were counted."""
    if not usage.total_tokens:
        return ""
    price = "" if usage.cost is None else f", {cost(usage)}"
    return f"{usage.input_tokens:,} in ({cache_share(usage)} cached), {usage.output_tokens:,} out{price}"
