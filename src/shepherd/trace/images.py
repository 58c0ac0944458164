"""Snapshots that hold a whole root filesystem, and how commands start there.

The top of such a snapshot has the directory ROOT, and beside it the file IMAGE, which holds the `Settings`.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from functools import cache
from io import BytesIO
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from shepherd.errors import InvalidValue
from shepherd.trace import codec
from shepherd.trace.storage.trees import EMPTY, Entry, Trees

ROOT, IMAGE = b"root", b"image"
MAX_ID = 0xFFFFFFFE
Owner = tuple[int, int] | None


class Account(Struct, frozen=True, omit_defaults=True):
    uid: int = 0
    gid: int = 0
    groups: tuple[int, ...] = ()
    home: str = "/root"

    @property
    def owner(self) -> Owner:
        """The account as an `Entry.owner`, where in an image None stands for root."""
        return (self.uid, self.gid) if self.uid or self.gid else None


class Settings(Struct, frozen=True, omit_defaults=True):
    workdir: str = "/"
    """Where commands start, and the part of the root that counts as the project."""
    account: Account = Account()
    env: dict[str, str] = {}
    has_project: bool = False
    """Whether a directory of the user's was put at `workdir`."""
    giver: Owner = None
    """Who owned that directory, if its files were handed to `account`."""
    entry_point: tuple[str, ...] = ()
    """Only Harbor's tasks have it started."""

    def __post_init__(self) -> None:
        ids = (self.account.uid, self.account.gid, *self.account.groups)
        texts = (self.workdir, self.account.home, *self.env, *self.env.values(), *self.entry_point)
        if self.workdir != "/" + os.path.normpath(self.workdir).lstrip("/") or "/../" in f"{self.workdir}/":
            raise InvalidValue(
                f"The working directory cannot be {self.workdir!r}.", hint="Give an absolute path."
            )
        if not all(0 <= id <= MAX_ID for id in ids) or any("\0" in text for text in texts):
            raise InvalidValue("The image has an impossible user or variable.", hint="Build it again.")

    @property
    def project_path(self) -> tuple[bytes, ...]:
        return (ROOT, *filter(None, os.fsencode(self.workdir).split(b"/")))


_decode: codec.Decoder[Settings] = codec.Decoder(Settings)
_loaded: WeakKeyDictionary[Trees, dict[bytes, Settings]] = WeakKeyDictionary()


def settings_of(trees: Trees, top: Entry) -> Settings | None:
    """The image settings of a snapshot, or None if it runs on the host's system."""
    if (file := trees.get(top, IMAGE)) is None:
        return None
    known = _loaded.setdefault(trees, {})
    if file.ref not in known:
        known[file.ref] = trees.objects.load(file.ref, _decode)
    return known[file.ref]


def text_file(trees: Trees, data: bytes, mode: int = 0o644) -> Entry:
    ref, size = trees.objects.put_file(BytesIO(data).read)
    return Entry(stat.S_IFREG | mode, 0, size, ref)


def snapshot(trees: Trees, root: Entry, settings: Settings) -> Entry:
    root = replace(root, mode=EMPTY.mode, owner=None)
    return trees.update(EMPTY, {ROOT: root, IMAGE: text_file(trees, codec.encode(settings))})


def account(trees: Trees, top: Entry, user: str) -> Account:
    """Who USER or USER:GROUP is, by name or number, according to the image's own files."""

    def table(name: bytes, numbers: slice) -> Iterator[list[str]]:
        file = trees.find(top, (ROOT, b"etc", name))
        for line in os.fsdecode(trees.content(file) if file and file.is_file else b"").splitlines():
            fields = line.split(":") + [""] * 6
            if all(_is_id(field) for field in fields[numbers]):
                yield fields

    name, _, group = user.partition(":")
    name = name or "0"
    row = next((row for row in table(b"passwd", slice(2, 4)) if name in (row[0], row[2])), None)
    if row is None and not (_is_id(name) or name == "root"):
        raise InvalidValue(
            f"There is no user {name!r} in the image's /etc/passwd.", hint="Name another, or a number."
        )
    if row:
        uid = int(row[2])
    elif name == "root":
        uid = 0
    else:
        uid = int(name)
    home = (row and row[5]) or ("/" if uid else "/root")
    groups = list(table(b"group", slice(2, 3)))
    if not group:
        others = {int(each[2]) for each in groups if row and row[0] in each[3].split(",")}
        return Account(uid, int(row[3]) if row else 0, tuple(sorted(others)), home)
    gid = next((each[2] for each in groups if each[0] == group), "0" if group == "root" else group)
    if not _is_id(gid):
        raise InvalidValue(
            f"There is no group {group!r} in the image's /etc/group.", hint="Name another, or a number."
        )
    return Account(uid, int(gid), (), home)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) <= MAX_ID


def reowned(trees: Trees, entry: Entry, old: Owner, new: Owner) -> Entry:
    """The entry, with all that `old` owns in it given to `new`."""

    @cache
    def change(entry: Entry) -> Entry:
        if entry.is_dir and entry.size:
            entry = trees.update(entry, {name: change(each) for name, each in trees.entries(entry).items()})
        return replace(entry, owner=new) if entry.owner == old else entry

    return entry if old == new else change(entry)
