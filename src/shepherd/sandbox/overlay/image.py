"""The overlay backend for branches that hold a whole root filesystem."""

from __future__ import annotations

from functools import lru_cache

from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import IdMap, ZygotePlan
from shepherd.sandbox.images.start import bash_in
from shepherd.sandbox.overlay.backend import OverlayBackend
from shepherd.sandbox.overlay.layers import Layers
from shepherd.sandbox.overlay.ownership import Ownership
from shepherd.sandbox.overlay.plan import APT_CONFIG, IMAGE_GIT_CONFIG, image_plan
from shepherd.sandbox.shell import Shell, image_shell
from shepherd.trace.images import IMAGE, Account, settings_of
from shepherd.trace.storage.trees import Entry


class ImageBackend(OverlayBackend):
    def __init__(self, config: BackendConfig, ownership: Ownership, single_user: Account | None) -> None:
        self.single_user = single_user
        self._ownership = ownership
        self._trees = config.store.graph.trees
        self._shells: dict[tuple[Entry | None, str], Shell] = {}
        self._shell_of = lru_cache(maxsize=256)(self._find_shell)
        super().__init__(config)

    def _plan(self) -> ZygotePlan:
        ids: IdMap | None = (
            {"only": (self.single_user.uid, self.single_user.gid)}
            if self.single_user
            else self._ownership.subordinate
        )
        return image_plan(self.config, self.scratch, ids)

    def _layers(self) -> Layers:
        if self._ownership.subordinate is None:
            return super()._layers()
        from shepherd.sandbox.overlay.userns_worker import MappedLayers

        return MappedLayers(self.config.store, self.cache.path, self.scratch, self._ownership.subordinate)

    def shell(self, snapshot: bytes) -> Shell:
        return self._shell_of(snapshot)

    def _find_shell(self, snapshot: bytes) -> Shell:
        top = self._trees.root(snapshot)
        bash = bash_in(self._trees, top) or "/bin/bash"
        if (key := (self._trees.get(top, IMAGE), bash)) not in self._shells:
            image = settings_of(self._trees, top)
            assert image is not None
            more = {"GIT_CONFIG_SYSTEM": IMAGE_GIT_CONFIG} if image.has_project else {}
            more |= {"APT_CONFIG": APT_CONFIG} if self.single_user else {}
            self._shells[key] = image_shell(self.config, bash, image, more, has_users=not self.single_user)
        return self._shells[key]
