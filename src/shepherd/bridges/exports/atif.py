"""Harbor's Agent Trajectory Interchange Format, version 1.8."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from shepherd import __version__
from shepherd.errors import ShepherdError
from shepherd.models.wire import Json, parsed
from shepherd.presentation.summary import summary
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.messages import ImageContent, Message, Usage


def trajectory(
    log: Sequence[Commit], name: str, locate: Callable[[ImageContent], str] = lambda image: image.data_url
) -> Json:
    """Each reply is a step, with its calls' results as its observation. So is each effect that no model asked for.

    `locate` gives the path or URL of an image.
    """
    steps, asked = _Steps(locate), history.intents(log)
    for commit in log:
        if isinstance(commit.event, events.ModelIntent):
            steps.begin(commit.event)
        elif (intent := asked.get(commit.seq)) is not None:
            steps.end(intent.event, commit)
    if not steps.found:
        raise ShepherdError(
            f"{name} has no model call or command, and a trajectory needs a step.",
            hint="Run something first.",
        )
    usage = sum((commit.usage for commit in log), Usage())
    tasks = history.tasks(log)
    agent = {
        "name": "shepherd",
        "version": __version__,
        "model_name": steps.model,
        "tool_definitions": steps.tools,
    }
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": log[-1].id,
        "agent": {key: value for key, value in agent.items() if value},
        "steps": steps.found,
        "final_metrics": {
            **{f"total_{key}": value for key, value in _metrics(usage).items()},
            "total_steps": len(steps.found),
        },
        "extra": {"ref": name, "tasks": [summary(start.event) for start, _ in tasks]},
    }


def _metrics(usage: Usage) -> Json:
    counts = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    return {**counts, **({} if usage.cost is None else {"cost_usd": usage.cost})}


class _Steps:
    def __init__(self, locate: Callable[[ImageContent], str]) -> None:
        self._locate = locate
        self.found: list[Json] = []
        self.model = ""
        self.tools: list[Json] = []
        self._replies: dict[str, Json] = {}
        """By the position of a model call, the step of the latest reply in its conversation."""
        self._latest = ""
        """The reply whose calls are being carried out. Their outcomes stand in until the model is told the results."""

    def _content(self, message: Message) -> str | list[Json]:
        sources = [{"media_type": each.media_type, "path": self._locate(each)} for each in message.images]
        images = [{"type": "image", "source": source} for source in sources]
        return [{"type": "text", "text": message.content}, *images] if images else message.content

    def _add(self, commit: Commit, source: str, message: str | list[Json], **more: Any) -> Json:
        when = datetime.fromtimestamp(commit.time, UTC).isoformat()
        about = {"commit": commit.id, "step": commit.index}
        step: Json = {"step_id": len(self.found) + 1, "timestamp": when, "source": source, "message": message}
        step |= {**more, "extra": about}
        self.found.append(step)
        return step

    def begin(self, intent: events.ModelIntent) -> None:
        self._latest = ""
        if reply := self._replies.get(intent.after):
            self._replies[intent.at] = reply

    def end(self, intent: Any, commit: Commit) -> None:
        outcome: Any = commit.event
        if isinstance(intent, events.ModelIntent):
            self._add_model_call(intent, commit)
        elif isinstance(intent, events.TaskStart | events.WrapIntent):
            self._latest = ""
        elif self._is_asked_for(intent):
            results = self._replies[self._latest].setdefault("observation", {"results": []})["results"]
            results.append({"content": _result(outcome)})
        else:
            fields = {
                key: value
                for key, value in codec.decode(codec.encode(intent)).items()
                if key not in ("kind", "at")
            }
            id, name = f"step-{commit.index}", getattr(intent, "name", intent.kind.partition(".")[0])
            call = {"tool_call_id": id, "function_name": name, "arguments": getattr(intent, "args", fields)}
            observation = {"results": [{"source_call_id": id, "content": _result(outcome)}]}
            self._add(commit, "agent", "", tool_calls=[call], observation=observation, llm_call_count=0)

    def _is_asked_for(self, intent: events.Intent) -> bool:
        """Whether an effect follows a reply of the same agent that called tools."""
        return "tool_calls" in self._replies.get(self._latest, ()) and intent.at.startswith(
            self._latest.rpartition(".")[0]
        )

    def _add_model_call(self, intent: events.ModelIntent, commit: Commit) -> None:
        self.tools = self.tools or [
            {
                "type": "function",
                "function": {
                    "name": each.name,
                    "description": each.description,
                    "parameters": each.parameters,
                },
            }
            for each in intent.tools
        ]
        reply = self._replies.get(intent.at)
        for message in intent.messages:
            if message.role == "assistant":
                reply = self._reply(commit, message, is_copied_context=True)
            elif message.role == "tool" and reply and _has_call(reply, message.tool_call_id):
                results = reply.setdefault("observation", {"results": []})["results"]
                results[:] = [each for each in results if "source_call_id" in each]
                results.append({"source_call_id": message.tool_call_id, "content": self._content(message)})
            else:
                self._add(commit, "system" if message.role == "system" else "user", self._content(message))
        outcome = commit.event
        if isinstance(outcome, events.ModelOutcome) and outcome.error is None:
            model = commit.info.get("model") or intent.model
            self.model = self.model or model
            self._latest = intent.at
            self._replies[intent.at] = self._reply(
                commit, outcome.message, model_name=model, metrics=_metrics(commit.usage)
            )

    def _reply(self, commit: Commit, message: Message, **more: Any) -> Json:
        calls = [
            {"tool_call_id": each.id, "function_name": each.name, "arguments": parsed(each.arguments)}
            for each in message.tool_calls
        ]
        return self._add(commit, "agent", message.content, **({"tool_calls": calls} if calls else {}), **more)


def _has_call(reply: Json, id: str) -> bool:
    return any(call["tool_call_id"] == id for call in reply.get("tool_calls", ()))


def _result(outcome: events.Outcome) -> str:
    if isinstance(outcome, events.ShellOutcome) and outcome.error is None:
        return (
            outcome.stdout
            + outcome.stderr
            + (f"[exit code {outcome.exit_code}]" if outcome.exit_code else "")
        )
    result = getattr(outcome, "result", None)
    return result if isinstance(result, str) else summary(outcome)
