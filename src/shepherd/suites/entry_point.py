"""Starting an image's ENTRYPOINT, as Harbor's containers do: with a command that only keeps them alive."""

from __future__ import annotations

import shlex

from shepherd.runtime.scope import Scope, ref_of
from shepherd.suites.example import SuiteError
from shepherd.trace.images import settings_of

_MARKER = "/dev/shm/.shepherd-started"
# An entry point that is a server itself never comes to the command, so it gets three seconds.
_SCRIPT = """\
{words} sh -c ': > {marker}; exec sleep infinity' > {marker}.log 2>&1 < /dev/null &
for _ in {{1..150}}; do [ ! -e {marker} ] && kill -0 $! 2> /dev/null || break; sleep 0.02; done
kill -0 $! 2> /dev/null || wait $! || {{ cat {marker}.log; exit 1; }}
rm -f {marker}
"""


async def start_entry_point(scope: Scope) -> None:
    settings = settings_of(ref_of(scope).session.store.graph.trees, scope.head.root)
    if settings is None or not settings.entry_point:
        return
    words = shlex.join(settings.entry_point)
    if (done := await scope.sh(_SCRIPT.format(words=words, marker=_MARKER), user="")).exit_code:
        raise SuiteError(f"The image's entry point, {words:.200}, failed. {done.stdout.strip()[-600:]}")
