"""Turning the layout and the host's view into instructions for the overlay helper."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from shepherd.errors import ShepherdError
from shepherd.git.sandbox_config import CONFIG_FILE
from shepherd.sandbox import hostview
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import IdMap, ZygotePlan
from shepherd.sandbox.overlay.checkpoint_cache import checkpoint_limit
from shepherd.sandbox.overlay.network import RESOLVER
from shepherd.sandbox.protocol import HOST_IN_IMAGE
from shepherd.trace.directory import excluded
from shepherd.trace.layout import HOME, PROJECT, TMP, is_within

_GIT_FILES, _IMAGE_GIT_FILES = "/run/shepherd/git", "/dev/.shepherd/git"
GIT_CONFIG, IMAGE_GIT_CONFIG = f"{_GIT_FILES}/{CONFIG_FILE}", f"{_IMAGE_GIT_FILES}/{CONFIG_FILE}"
_HOST_FILES = "/run/shepherd/host"
"""Where the host's single files are shown, beside the staging directory."""
APT_CONFIG, _IMAGE_RESOLVER = "/dev/.shepherd/apt.conf", "/dev/.shepherd/resolv.conf"


def _empty_plan(config: BackendConfig, scratch: str) -> ZygotePlan:
    """A plan for a root that shows nothing of the host."""
    project = config.store.graph.layout.project
    return {
        "op": "start_zygote",
        "supervisor": config.for_supervisor(),
        "cache": config.cache.path,
        "scratch": scratch,
        "real": project if os.path.exists(os.path.join(project, excluded.FILE_NAME)) else "",
        "image": False,
        "ids": None,
        "exposed": [],
        "hidden": [],
        "directories": [],
        "links": {},
        "files": {},
        "binds": [],
        "resolver": "",
        "devices": list(config.devices),
        "checkpoint_limit": checkpoint_limit() if config.processes == "keep" else None,
    }


def image_plan(config: BackendConfig, scratch: str, ids: IdMap | None) -> ZygotePlan:
    # apt checks that it has really become another user, unless it is told to stay root.
    files = {
        **config.git_files(_IMAGE_GIT_FILES, hostview.SYSTEM),
        APT_CONFIG: b'APT::Sandbox::User "root";\n',
    }
    if config.network is True:
        files[_IMAGE_RESOLVER] = RESOLVER
    elif config.network:
        with suppress(OSError), open("/etc/resolv.conf", "rb") as file:
            files[_IMAGE_RESOLVER] = file.read()
    resolver = _IMAGE_RESOLVER if _IMAGE_RESOLVER in files else ""
    exposed: list[tuple[str, str | None]] = [
        (path, f"../../..{HOST_IN_IMAGE}{path}") for path in config.expose
    ]
    return {
        **_empty_plan(config, scratch),
        "image": True,
        "ids": ids,
        "exposed": exposed,
        "files": files,
        "resolver": resolver,
    }


def host_plan(config: BackendConfig, scratch: str) -> ZygotePlan:
    """A plan for a root that shows the host's system.

    Also fills the skeleton: the lowest layer, which holds the mount points and links that lie inside the branch, and
    the settings that its home starts with.
    """
    layout, cache = config.layout, config.cache.path
    if any(is_within(path, layout.project) for path in ("/usr", "/etc", "/dev", "/proc", "/run")):
        raise ShepherdError(
            f"{layout.project} holds the system itself.", hint="Give the directory of a project."
        )
    skeleton = os.path.join(cache, scratch, "skeleton")
    for part in (PROJECT, TMP, HOME):
        os.makedirs(os.path.join(skeleton, part.decode()))
    sources = {place: f"view/{part.decode()}" for place, part in layout.places.items()}
    exposed: list[tuple[str, str | None]] = []
    view = hostview.HostView(layout, config.expose, config.warn)
    links, aliases = {}, {**view.links, **layout.aliases}
    for path in view.paths:
        is_in_branch = any(is_within(path, place) for place in layout.places)
        if is_in_branch and os.path.isfile(path):  # A link to it saves each sandbox a mount.
            exposed.append((path, f"../host{path}"))
            aliases[path] = _HOST_FILES + path
        elif is_in_branch:
            sources[path] = f"host/{len(exposed)}"
            exposed.append((path, sources[path]))
        elif os.path.islink(path):
            links[path] = os.path.realpath(path)
        else:
            exposed.append((path, None))
    resolver = os.path.realpath("/etc/resolv.conf")
    if config.network == "host" and not is_within(resolver, "/etc"):
        exposed.append((resolver, None))
    binds = []
    for target in sorted(sources):
        outer = max((place for place in sources if is_within(os.path.dirname(target), place)), default=None)
        if outer in layout.places:
            os.makedirs(
                os.path.join(skeleton, layout.places[outer].decode(), os.path.relpath(target, outer)),
                exist_ok=True,
            )
        binds.append((sources[target], target, outer is None))
    for alias, real in aliases.items():
        if (parts := layout.locate(alias)) is None:
            links[alias] = real
        elif len(parts) > 1:
            link = os.path.join(os.fsencode(skeleton), *parts)
            with suppress(OSError):  # A mount point lies there already, and takes precedence.
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(os.fsencode(real), link)
    _write_all(Path(skeleton, HOME.decode()).resolve(), view.settings.home_files)
    return {
        **_empty_plan(config, scratch),
        "exposed": exposed,
        "hidden": view.hidden(config.store.location.private),
        "directories": [target for _, target, outermost in binds if outermost],
        "links": {**links, "/var/tmp": "/tmp", "/var/run": "/run"},
        "files": {
            **config.git_files(_GIT_FILES, [layout.work_tree, *view.paths]),
            **view.settings.replacements,
            **({"/etc/resolv.conf": RESOLVER} if config.network is True else {}),
        },
        "binds": binds,
    }


def _write_all(home: Path, files: dict[str, bytes]) -> None:
    """Where the skeleton has a link, as into a project of dotfiles, writing would change the user's real file."""
    for place, text in files.items():
        if (file := home / place).resolve() == file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text)
