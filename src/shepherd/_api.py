"""The public surface. Every name here is kept for good."""

from shepherd.engine.interception import Answer, Deny, Rewrite, approval
from shepherd.errors import (
    AgentFailed,
    BranchBusy,
    Denied,
    Diverged,
    ImageError,
    InvalidValue,
    LimitExceeded,
    MergeConflict,
    ModelError,
    OutcomeUnknown,
    ReplayStalled,
    SandboxUnavailable,
    ShepherdError,
    StorageError,
    StoreCorrupt,
    UnknownRef,
)
from shepherd.models.protocol import Model, Reply, Request
from shepherd.models.scripted import ScriptedModel
from shepherd.presentation import notebook  # noqa: F401 - it registers how commits and diffs are shown
from shepherd.runtime.agent.mcp.tools import mcp_tools
from shepherd.runtime.agent.task import task
from shepherd.runtime.body import ask, current, now, random, sh, sleep
from shepherd.runtime.executor import Executor
from shepherd.runtime.isolated.task import load_task
from shepherd.runtime.opening import open
from shepherd.runtime.scope import Scope
from shepherd.runtime.task import Task
from shepherd.runtime.tool import Tool, tool
from shepherd.runtime.wrapped.task import wrap
from shepherd.sandbox.images.source import Image
from shepherd.sandbox.limits import Limits
from shepherd.trace import events
from shepherd.trace.commits import Commit
from shepherd.trace.messages import ImageContent, Message, ToolCall, Usage
from shepherd.trace.store import Store
from shepherd.trace.turns import Turn

__all__ = [
    "AgentFailed",
    "Answer",
    "BranchBusy",
    "Commit",
    "Denied",
    "Deny",
    "Diverged",
    "Executor",
    "Image",
    "ImageContent",
    "ImageError",
    "InvalidValue",
    "LimitExceeded",
    "Limits",
    "MergeConflict",
    "Message",
    "Model",
    "ModelError",
    "OutcomeUnknown",
    "ReplayStalled",
    "Reply",
    "Request",
    "Rewrite",
    "SandboxUnavailable",
    "Scope",
    "ScriptedModel",
    "ShepherdError",
    "StorageError",
    "Store",
    "StoreCorrupt",
    "Task",
    "Tool",
    "ToolCall",
    "Turn",
    "UnknownRef",
    "Usage",
    "approval",
    "ask",
    "current",
    "events",
    "load_task",
    "mcp_tools",
    "now",
    "open",
    "random",
    "sh",
    "sleep",
    "task",
    "tool",
    "wrap",
]
