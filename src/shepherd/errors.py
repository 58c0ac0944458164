"""Every error that Shepherd raises on purpose. Each message names the cause and the next step."""


class ShepherdError(Exception):
    """The base of all of Shepherd's errors. Its text is the `cause`, and then the `hint` at the next step."""

    hint = ""

    def __init__(self, *args: object, hint: str = "") -> None:
        if hint:
            cause = str(args[0])
            args = (cause + hint if cause.endswith("\n") else f"{cause} {hint}",)
            self.hint = hint
        super().__init__(*args)

    @property
    def cause(self) -> str:
        return str(self).removesuffix(self.hint).rstrip()


class Interruption(ShepherdError):
    """Something stopped a task that is not its own failure. Uncaught, it leaves the task resumable."""


class Diverged(Interruption):
    """A resumed body asked for something other than what was recorded."""


class ReplayStalled(Interruption):
    """A replayed body neither asked for the next recorded effect nor for another, within the time allowed."""


class BranchBusy(Interruption):
    """Another scope or process is writing to the branch."""


class SandboxUnavailable(Interruption):
    """This host cannot provide the sandbox, or the sandbox died."""


class ImageError(ShepherdError):
    """An image cannot be read, pulled or built."""


class StoreCorrupt(Interruption):
    """Part of the store is missing or damaged."""


class StorageError(Interruption):
    """Files could not be read or recorded: a full disk, say, or a store of a newer format."""


class ModelError(Interruption):
    """The model could not be reached, or rejected the request."""

    is_rejection: bool | None = None
    """Whether the fault lay in the request, and not with the provider or the account. None if that is unknown."""


class OutcomeUnknown(Interruption):
    """A tool that cannot be undone was started, and its outcome was never recorded."""


class MergeConflict(ShepherdError):
    """Both sides changed these `paths` in ways that do not combine. Nothing was changed."""

    def __init__(self, message: str, paths: list[str] | None = None, *, hint: str = "") -> None:
        super().__init__(message, hint=hint)
        self.paths = paths or []


class UnsettledConflict(MergeConflict):
    """A conflict that choosing a side would settle."""


class Denied(ShepherdError):
    """An interceptor refused the effect. The message is its reason."""

    @property
    def reason(self) -> str:
        return str(self)


class LimitExceeded(Interruption):
    """A task used up its turns, tokens, time, budget or context."""


class ContextFull(LimitExceeded):
    """A model refused a conversation as too long for its context."""


class AgentFailed(ShepherdError):
    """A wrapped agent ended with an `exit_code` other than 0."""

    def __init__(self, message: str, exit_code: int = 1, *, hint: str = "") -> None:
        super().__init__(message, hint=hint)
        self.exit_code = exit_code


class InvalidValue(ShepherdError, ValueError, TypeError):
    """An argument or result does not fit its annotation, or cannot be recorded."""


class UnknownRef(ShepherdError, LookupError):
    """No branch or commit goes by that name."""


class NoSuchFile(ShepherdError, FileNotFoundError):
    """The path is not in the commit's tree."""


def with_status(error: ModelError, status: int) -> ModelError:
    """The error, marked with what the HTTP status says of its cause."""
    error.is_rejection = status in (400, 404, 413, 422)
    return error


def explained(error: BaseException) -> str:
    """For a user. Shepherd's own errors say all in their text; another needs its type too."""
    return str(error) if isinstance(error, ShepherdError) else f"{type(error).__name__}: {error}"
