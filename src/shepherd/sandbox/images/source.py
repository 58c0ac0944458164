"""What users say to name an image."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from shepherd.errors import InvalidValue
from shepherd.trace.commits import Commit
from shepherd.trace.layout import PathLike


@dataclass(frozen=True)
class Image:
    """A root directory, an OCI or Docker archive, a Dockerfile or an image reference, and how to use it."""

    source: PathLike | Commit
    """A commit stands for an image that the store has imported."""
    _: KW_ONLY
    workdir: str | None = None
    user: str | None = None
    map: Mapping[str, PathLike] = field(default_factory=dict)
    """Images to use in place of those with these names, here or after a Dockerfile's FROM. `*` is a wildcard."""

    def __post_init__(self) -> None:
        for each in (self.source, *self.map.values()):
            if isinstance(each, Commit):
                continue
            if (
                not isinstance(each, str | bytes | os.PathLike)
                or not os.fspath(each)
                or b"\0" in os.fsencode(each)
            ):
                raise InvalidValue(
                    f"{each!r:.80} is not an image.",
                    hint="Give a root directory, an archive, a Dockerfile or a reference.",
                )
        if self.workdir is not None and not str(self.workdir).startswith("/"):
            raise InvalidValue(
                f"The working directory cannot be {self.workdir!r}.", hint="Give an absolute path."
            )


ImageLike = Image | PathLike


def as_image(given: ImageLike) -> Image:
    return given if isinstance(given, Image) else Image(given)


def parse_map(pairs: list[str]) -> dict[str, str]:
    found = {}
    for pair in pairs:
        name, _, local = pair.partition("=")
        if not name or not local:
            raise InvalidValue(
                f"Cannot map images with {pair!r}.", hint="Write NAME=IMAGE, as in 'ubuntu:*=./root'."
            )
        found[name] = os.path.expanduser(local)
    return found
