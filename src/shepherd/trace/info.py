"""What an execution records beside its commit. None of it is hashed, and all of it is part of the store's format."""

from __future__ import annotations

from typing import Any, TypedDict


class Info(TypedDict, total=False):
    """A model's own `Reply.info` may add keys to these."""

    memory: dict[str, Any]
    """On any commit that has live processes, its `Memory`."""

    # On any commit of a run
    origin: int
    """The execution of the meta-agent's intent that started or resumed the run, or asked for a note or a merge."""
    wakes: list[str]
    """The body's own timers and threads that ended since the commit before, in the order that it heard of them."""
    task: dict[str, Any]
    options: dict[str, Any]
    """The run's code and options from here on: at its start, and wherever a resume replaced them."""
    unset: list[str]
    """The options that a resume took off, though the task's code may still set them."""
    files: dict[str, str]
    """The file of each task or tool that the event refers to."""
    scopes: dict[str, int]
    """The head of each scope that the event refers to."""

    # On an intent
    version: int
    """For a task's start, the version of the engine and of the built-in agent's prompts. It is absent for 1."""
    requires: list[str]
    """The interceptors without which the task may not be resumed."""
    ref: str
    file: str
    """Where to find a compensable tool again."""
    network: bool | str | list[str]
    """The network that commands had, if any: True, "host" or the allowed hosts."""

    # On an outcome
    seconds: float
    reused: bool
    args: dict[str, Any]
    """A tool's arguments, if an interceptor rewrote them."""
    branch: str
    """The name of a new fork."""
    usage: dict[str, Any]
    model: str
    settings: dict[str, Any]
    """The settings of a model call, if a resume changed them after its intent."""
    trimmed: str
    """What a model wrote after a tool call in its text. It is no part of the conversation."""
    omitted: list[str]
    """The options of a model call that its server could not be sent."""
    response_id: str | None
    prompt_offset: int
    new_prompt_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]
    """From a model that can be trained. Its prompt is the earlier call's tokens up to the offset, then the new."""

    # In a wrapped agent's run
    request: dict[str, Any]
    """What is new in a request that arrived."""
    snapshot: bool
    """Whether the agent's files were read for this commit."""
    pending: list[int]
    """With a snapshot at a request: the exchanges in which the agent had not had its answer."""
    running: list[str]
    """With a snapshot at a request: the commands that the agent had running."""
    splice: dict[str, list[dict[str, Any]]]
    """With the first snapshot after the agent started again: the items that stand in for some of its own."""
    terminal: bool
    input_open: bool
    """Whether it has a terminal, or else a pipe for input that had not ended."""
    input: str
    """What it was given since its last request, as Latin-1, unless the event's text is just that."""
    undelivered: bool
    """Whether an answer never reached the agent."""
    response: dict[str, Any]
    echoed: dict[str, Any]
    """The provider's response, and the parts of the request that it repeated."""
    status: int
    body: str
    type: str
    """A provider's refusal, as HTTP had it."""
    replies: int
    """How many replies the agent had had when it ended."""

    # On a merge
    report: dict[str, Any]
    """If a task asked for it, the report that the task is to get."""
    graft: bool
    """Whether the two sides had no true base."""
    left_out: list[str]
