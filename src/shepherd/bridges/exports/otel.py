"""OpenTelemetry spans by the GenAI conventions, as OTLP's JSON: bodies of POSTs to a collector's /v1/traces.

The ids come from executions. So a span has the same ids in every export that holds it, be that of a fork or of a
branch that has grown, and a call that was made twice has two spans.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from shepherd import __version__
from shepherd.bridges.exports.otel_attributes import CONTENT, described
from shepherd.models.wire import Json
from shepherd.presentation.summary import summary
from shepherd.presentation.text import shortened
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.position import Position
from shepherd.trace.stops import Stop
from shepherd.trace.storage.objects import digest

REQUEST_BYTES = 1 << 20
"""No request is larger. OTLP's receivers take 4 MiB by default."""
_ENVELOPE_BYTES, _MESSAGE_CHARACTERS = 1000, 2000
_SCHEMA_URL = "https://opentelemetry.io/schemas/gen-ai-dev/1.42.0-dev"
_INTERNAL, _CLIENT, _ERROR = 1, 3, 2

_Error = tuple[str, str]
"""The value of `error.type`, and a message."""


def requests(
    log: Sequence[Commit],
    name: str,
    stops: Mapping[int, Stop],
    *,
    sent: Sequence[Commit] = (),
    content: bool = True,
) -> Iterator[bytes]:
    """One trace, in as many requests as it takes. What had ended within the log `sent` is left out."""
    batch: list[Json] = []
    size = _ENVELOPE_BYTES
    for span in _Trace(log, stops, content).spans(name, {commit.seq for commit in sent}):
        length = len(codec.encode(span)) + 1
        if length > REQUEST_BYTES - _ENVELOPE_BYTES:
            span["attributes"] = [each for each in span["attributes"] if each["key"] not in CONTENT]
            span["droppedAttributesCount"] = 1
            length = len(codec.encode(span)) + 1
        if size + length > REQUEST_BYTES:
            yield _request(batch)
            batch, size = [], _ENVELOPE_BYTES
        batch.append(span)
        size += length
    yield _request(batch)


def _request(spans: list[Json]) -> bytes:
    scope = {"scope": {"name": "shepherd", "version": __version__}, "schemaUrl": _SCHEMA_URL, "spans": spans}
    resource = {"attributes": _attributes({"service.name": "shepherd"})}
    return codec.encode({"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]})


def _id_of(commit: Commit, digits: int = 16) -> str:
    return digest(codec.encode((commit.id, commit.time))).hex()[:digits]


def _error_of(outcome: events.Event) -> _Error | None:
    if isinstance(outcome, events.Outcome) and outcome.error:
        kind = outcome.error.types[0].rpartition(":")[2]
    elif isinstance(outcome, events.Aborted):
        kind = "CancelledError"
    elif isinstance(outcome, events.ShellOutcome | events.WrapOutcome) and outcome.exit_code:
        kind = "timeout" if getattr(outcome, "timed_out", False) else str(outcome.exit_code)
    else:
        return None
    return kind, summary(outcome)


class _Trace:
    def __init__(self, log: Sequence[Commit], stops: Mapping[int, Stop], content: bool) -> None:
        self._log, self._content = log, content
        self._id = _id_of(log[0], 32)
        self._stops = [(commit, stops[commit.seq]) for commit in log if commit.seq in stops]
        self._final = stops.get(log[-1].seq)
        self._asked = history.intents(log)
        self._outcomes: dict[int, list[Commit]] = {}
        for commit in (each for each in log if each.seq in self._asked):
            self._outcomes.setdefault(self._asked[commit.seq].commit.seq, []).append(commit)
        self._parents = {Position(commit.event.at).task for commit in log}

    def spans(self, name: str, sent: set[int]) -> Iterator[Json]:
        first, final = self._log[0], self._final
        until = final.time if final else self._log[-1].time
        error = (final.error_type, final.cause) if final else None
        ids = {"": _id_of(first)}
        if self._log[-1].seq not in sent:
            yield self._span(
                ids[""], "", f"shepherd {name}", (first.time, until), {"shepherd.ref": name}, error
            )
        for commit in (each for each in self._log if isinstance(each.event, events.Intent)):
            parent = Position(commit.event.at).parent
            while parent not in ids:  # A position may lie under an asyncio task, which has no span.
                parent = parent.parent
            ids[commit.event.at] = _id_of(commit)
            for id, end, times, failure in self._attempts(commit, until, error):
                if (end or self._log[-1]).seq not in sent:
                    title, attributes = described(self._asked[end.seq].event if end else commit.event, end)
                    attributes |= {"shepherd.commit": commit.id, "shepherd.step": commit.index}
                    yield self._span(id, ids[parent], title, times, attributes, failure)

    def _attempts(
        self, intent: Commit, until: float, final: _Error | None
    ) -> Iterable[tuple[str, Commit | None, tuple[float, float], _Error | None]]:
        """The id, outcome, times and error of each span of an effect.

        A task, or whatever else holds effects, has one span. Another effect has one for the attempt that stopped
        the run, if one did, and one for its outcome. That began when the effect did, so it holds no pause.
        """
        outcomes = self._outcomes.get(intent.seq, [])
        end = outcomes[-1] if outcomes else None
        if isinstance(intent.event, events.TaskStart | events.WrapIntent) or intent.event.at in self._parents:
            times = (intent.time, end.time if end else until)
            return [(_id_of(intent), end, times, _error_of(end.event) if end else final)]
        attempts: list[tuple[str, Commit | None, tuple[float, float], _Error | None]] = []
        last = end.index if end else len(self._log)
        if met := [stop for commit, stop in self._stops if intent.index <= commit.index < last]:
            times = (max(intent.time, met[-1].began), met[-1].time)
            attempts.append((_id_of(intent), None, times, (met[-1].error_type, met[-1].cause)))
        elif end is None:
            attempts.append((_id_of(intent), None, (intent.time, until), None))
        if answers := [each for each in outcomes if "usage" in each.info] or outcomes[-1:]:
            done = answers[-1]  # A reply that came too late for its task was paid for all the same.
            began = max(intent.time, done.time - done.info.get("seconds", done.time))
            attempts.append((_id_of(done), done, (began, done.time), _error_of(done.event)))
        return attempts

    def _span(
        self,
        id: str,
        parent: str,
        name: str,
        times: tuple[float, float],
        attributes: Json,
        error: _Error | None,
    ) -> Json:
        if not self._content:
            attributes = {key: value for key, value in attributes.items() if key not in CONTENT}
        span = {
            "traceId": self._id,
            "spanId": id,
            **({"parentSpanId": parent} if parent else {}),
            "name": name[:_MESSAGE_CHARACTERS],
            "kind": _CLIENT if attributes.get("gen_ai.operation.name") == "chat" else _INTERNAL,
            "startTimeUnixNano": str(int(times[0] * 1e9)),
            "endTimeUnixNano": str(int(max(times) * 1e9)),
            "attributes": _attributes({**attributes, "error.type": error and error[0]}),
        }
        if error:
            message = shortened(error[1], _MESSAGE_CHARACTERS) if self._content else error[0]
            span["status"] = {"code": _ERROR, "message": message}
        return codec.encodable(span)


def _value(value: object) -> Json:
    if isinstance(value, list):
        return {"arrayValue": {"values": [_value(each) for each in value]}}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"doubleValue": value} if isinstance(value, float) else {"stringValue": str(value)}


def _attributes(values: Json) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in values.items() if value is not None]
