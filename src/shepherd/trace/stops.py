"""Why a run stands still at a commit. An interruption makes no commit, so its cause is kept beside the head."""

from __future__ import annotations

from msgspec import Struct

from shepherd.trace import codec
from shepherd.trace.commits import STOP_LABEL, Graph


class Stop(Struct, frozen=True):
    """The latest setback of one branch at one commit."""

    error_type: str
    cause: str
    began: float
    """When the run that met it was started or resumed."""
    time: float
    is_retrying: bool = False
    """Whether the run was waiting for a provider, and had not given up."""


_decode: codec.Decoder[Stop] = codec.Decoder(Stop)


def record(graph: Graph, seq: int, branch: int, stop: Stop) -> None:
    graph.annotate(seq, {f"{STOP_LABEL}{branch}": stop})


def at(graph: Graph, seq: int, branch: int) -> Stop | None:
    query = "SELECT value FROM annotations WHERE seq = ? AND name = ?"
    rows = graph.database.rows(query, (seq, f"{STOP_LABEL}{branch}"))
    return _decode(rows[0][0]) if rows else None


def at_heads(graph: Graph) -> list[tuple[int, str, Stop]]:
    """The id and name of each branch that has a stop at its head."""
    query = (
        "SELECT b.id, b.name, value FROM branches b JOIN annotations a ON seq = head AND a.name = ? || b.id"
    )
    return [(id, name, _decode(value)) for id, name, value in graph.database.rows(query, (STOP_LABEL,))]


def latest_by_commit(graph: Graph) -> dict[int, Stop]:
    """By execution, the last time that any branch gave up there."""
    rows = graph.database.rows("SELECT seq, value FROM annotations WHERE name GLOB ?", (f"{STOP_LABEL}*",))
    found = sorted(((seq, _decode(value)) for seq, value in rows), key=lambda pair: pair[1].time)
    return {seq: stop for seq, stop in found if not stop.is_retrying}
