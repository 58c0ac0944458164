"""The user's edits beside branches, with merge, revert, sync, apply and undo."""

from random import Random

import shepherd as sp
from shepherd.runtime.scope import ref_of, scope_of

from .harness import FILES, contents, expect, read_files
from .shrink import without_runs
from .spelling import LINES, PATHS, make, split

place = "own"
_PHRASES = {
    "edit": 6,
    "change": 5,
    "new": 2,
    "fork": 1,
    "merge": 3,
    "revert": 1,
    "sync": 2,
    "apply": 4,
    "undo": 1,
    "change apply": 2,
    "change apply undo": 1,
    "change apply revert apply": 1,
    "change apply revert sync apply": 1,
    "edit new merge merge apply": 1,
}
"""Random single moves seldom line up to a revert that is followed, so some come in a row."""


def generate(seed):
    random, moves = Random(seed), []
    while len(moves) < 16:
        branch = random.randrange(12)
        for verb in random.choices(list(_PHRASES), list(_PHRASES.values()))[0].split():
            path, line = random.choice([0, 0, 1, 2, 3]), random.randrange(LINES)
            value = None if random.random() < 0.15 else random.randrange(3)
            other = random.randrange(12)
            if verb == "merge" and moves and moves[-1]["verb"] == "merge":  # The same two, the other way.
                branch, other = moves[-1]["other"], moves[-1]["branch"]
            moves.append(
                {"verb": verb, "branch": branch, "other": other, "path": path, "line": line, "value": value}
            )
    return moves


smaller = without_runs


class _Desk:
    def __init__(self, project):
        self.project, self.scopes, self.commits = project, [project.root], {0: project.root.head}

    async def play(self, move, after):
        """The model has said what an edit is to write, and which commit a fork or a revert is to."""
        verb, number, name = move["verb"], move["branch"] % len(self.scopes), PATHS[move["path"]]
        scope = self.scopes[number]
        if verb == "edit":
            data, file = contents(after["directory"]).get(name), self.project.path / name
            file.write_bytes(data) if data else file.unlink(missing_ok=True)
        elif verb == "change":
            data = contents(after["branches"][number][1]).get(name)
            await (scope.write(name, data) if data else scope.sh(f"rm -f {name}"))
        elif verb == "new":
            self.scopes.append(scope_of(await ref_of(scope).session.open(f"new-{len(self.scopes)}")))
        elif verb == "fork":
            self.scopes.append(await scope.fork(self.commits[after["branches"][-1][0]]))
        elif verb == "revert":
            await scope.revert(self.commits[after["branches"][number][0]])
        elif verb == "merge":
            await scope.merge(self.scopes[move["other"] % len(self.scopes)].head)
        else:
            await (scope.sync() if verb == "sync" else scope.apply(undo=verb == "undo"))

    async def answer(self, move, after):
        try:
            await self.play(move, after)
        except sp.MergeConflict as conflict:
            return make("conflict", paths=sorted(map(PATHS.index, conflict.paths)))
        except sp.ShepherdError as error:
            if type(error) is not sp.ShepherdError:
                raise
            return "refused"
        return "done"


async def check(model, project, moves, counts):
    desk = _Desk(project)
    for number, (move, after) in enumerate(
        zip(moves, model.play("directory", files=FILES, moves=moves), strict=True)
    ):
        kind, fields = split(after["answer"])
        counts[move["verb"], kind] += 1
        if kind == "notModelled":
            continue
        answer = make(kind, paths=sorted(fields["paths"])) if fields else kind
        expect(f"the answer to move {number}", answer, await desk.answer(move, after))
        on_disk = read_files(lambda name: (project.path / name).read_bytes())
        expect(f"the directory after move {number}", contents(after["directory"]), on_disk)
        for branch, ((time, files), scope) in enumerate(zip(after["branches"], desk.scopes, strict=True)):
            what = f"branch {branch} after move {number}"
            expect(f"the head of {what}", desk.commits.setdefault(time, scope.head), scope.head)
            expect(f"the files of {what}", contents(files), read_files(scope.head.read))
        if move["verb"] in ("sync", "apply") and kind == "done":
            counts[move["verb"], "of those following a revert"] += after["followsRevert"]
            counts[move["verb"], "of those merging lines"] += after["mergesLines"]
