"""The first snapshot of a branch that runs in an image."""

from __future__ import annotations

import os
import stat

from msgspec.structs import replace

from shepherd.errors import ImageError
from shepherd.sandbox.images.source import Image
from shepherd.trace import images
from shepherd.trace.images import ROOT, Settings
from shepherd.trace.layout import EXCLUDED, Layout, is_within, project_of
from shepherd.trace.storage.trees import EMPTY, Entry, Trees, as_dir

_PROJECT_PLACE = "/workspace"
"""Where a project goes in an image that names no working directory."""
_SYSTEM = ("/usr", "/etc", "/bin", "/proc", "/dev", "/sys")
_HOSTS = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n"
_BASH = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash")


def bash_in(trees: Trees, top: Entry) -> str | None:
    layout = Layout("/", Settings())
    for path in _BASH:
        _, found = layout.resolve(trees, top, path)
        if found and found.is_file:
            return path
    return None


def first_snapshot(trees: Trees, top: Entry, label: str, image: Image, project: Entry | None) -> Entry:
    """`top` is the image as it was imported, and `project` the snapshot of the user's directory, if there is one."""
    given = images.settings_of(trees, top)
    if given is None or bash_in(trees, top) is None:
        raise ImageError(
            f"Commands run in bash, and the image {label} has none.", hint="Add it to the image."
        )
    account = given.account if image.user is None else images.account(trees, top, str(image.user))
    wanted = image.workdir or (_PROJECT_PLACE if project and given.workdir == "/" else given.workdir)
    workdir, present = Layout("/", given).resolve(trees, top, wanted)
    if (present and not present.is_dir) or (project and any(is_within(path, workdir) for path in _SYSTEM)):
        raise ImageError(
            f"{wanted} cannot be the working directory in {label}.",
            hint="Give another with sp.Image(workdir=).",
        )
    content = project_of(trees, project) if project else EMPTY
    settings = Settings(
        workdir, account, given.env, project is not None, account.owner and content.owner, given.entry_point
    )
    top = _completed(trees, top)
    if project is not None:
        content = images.reowned(trees, content, settings.giver, account.owner)
        top = trees.put(top, settings.project_path, content, 0)
    elif present is None:
        top = trees.put(top, settings.project_path, replace(EMPTY, owner=account.owner), 0)
    top = images.snapshot(trees, as_dir(trees.get(top, ROOT)), settings)
    return trees.update(top, {EXCLUDED: project and trees.get(project, EXCLUDED)})


def _completed(trees: Trees, top: Entry) -> Entry:
    """Add what a container runtime would supply: mount points, /tmp, and a name for the loopback address."""

    def find(path: str) -> Entry | None:
        return trees.find(top, (ROOT, *os.fsencode(path).split(b"/")))

    supplied = dict.fromkeys(("proc", "sys", "dev"), EMPTY)
    if find("tmp") is None:
        supplied["tmp"] = Entry(stat.S_IFDIR | 0o1777)
    etc = find("etc")
    if etc is None or etc.is_dir:
        hosts_file, resolver = find("etc/hosts"), find("etc/resolv.conf")
        hosts = trees.content(hosts_file) if hosts_file and hosts_file.is_file else b""
        if b"localhost" not in hosts:
            supplied["etc/hosts"] = images.text_file(trees, _HOSTS + hosts)
        if resolver is None or not resolver.is_file:
            supplied["etc/resolv.conf"] = images.text_file(trees, b"")
    for path, entry in supplied.items():
        top = trees.put(top, (ROOT, *os.fsencode(path).split(b"/")), entry, 0)
    return top
