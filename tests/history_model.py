"""What merge, sync, apply and undo should do, on dictionaries. It shares no code with Shepherd.

A file's content is one unique token, so two different changes to a file always conflict.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise

_clock = count()


@dataclass(eq=False)
class State:
    files: dict
    parents: list = field(default_factory=list)
    is_directory: bool = False
    time: int = field(default_factory=lambda: next(_clock))
    removed: set = field(default_factory=set)
    """The tokens that a command overwrote or deleted in making this state."""

    def inputs(self):
        return self.parents


@dataclass(eq=False)
class Apply(State):
    branch: str = ""
    source: State = None
    before: dict = None
    wrote: bool = False
    undone_by: State = None
    replaced_by: "Apply" = None

    @property
    def stands(self):
        return not self.undone_by and not (self.replaced_by and not self.replaced_by.undone_by)

    def inputs(self):
        return [*self.parents, self.source] if self.stands else self.parents


def history(*states, own=False, without=()):
    """With `own`, not what came through the directory. The sources of the applies in `without` are left out."""
    found, todo = set(), list(states)
    while todo:
        if (state := todo.pop()) not in found:
            found.add(state)
            todo += (
                [] if own and state.is_directory else state.parents if state in without else state.inputs()
            )
    return found


def three_way(base, ours, theirs, settle):
    """The files, and the paths that conflict. `settle` is given the three versions of each of those."""
    merged, conflicts = {}, set()
    for path in {*base, *ours, *theirs}:
        was, mine, yours = base.get(path), ours.get(path), theirs.get(path)
        if was == mine or yours in (was, mine):
            merged[path] = yours if was == mine else mine
        else:
            merged[path] = settle(was, mine, yours)
            conflicts.add(path)
    return {path: token for path, token in merged.items() if token}, conflicts


def differing(one, other):
    return {path for path in {*one, *other} if one.get(path) != other.get(path)}


def ours(was, mine, yours):
    return mine


def theirs(was, mine, yours):
    return yours


def neither(was, mine, yours):
    return ("markers", mine, yours) if mine and yours else was


class Model:
    """Each operation gives the paths that conflict, and changes nothing if there are any and no `side` is chosen."""

    def __init__(self, files):
        self.directory = dict(files)
        self.seen = None
        self.heads = {}
        self.applies = []

    def shared(self, left, right, directory_wins=None, without=()):
        on_left, on_right = history(*left, without=without), history(*right, without=without)
        common = on_left & on_right
        latest = common - history(*(parent for state in common for parent in state.inputs()), without=without)
        first, *others = sorted(latest, key=lambda state: -state.time)
        files, taken = first.files, [first]
        for other in others:
            side = (
                neither
                if directory_wins is None
                else theirs
                if other.is_directory == directory_wins
                else ours
            )
            files = three_way(self.shared(taken, [other], without=without), files, other.files, side)[0]
            taken.append(other)
        for apply in reversed(self.applies):  # A branch that has not seen its apply undone keeps that work.
            for knowing, other, side in ((on_left, on_right, right), (on_right, on_left, left)):
                missed = apply.undone_by in knowing and apply in other and apply.undone_by not in other
                if missed and apply.source in history(*side, own=True) and apply.source not in knowing:
                    files = three_way(apply.files, files, apply.before, ours)[0]
        return files

    def look(self):
        self.seen = State(dict(self.directory), [self.seen] if self.seen else [], is_directory=True)
        return self.seen

    def change(self, branch, path, token):
        head = self.heads[branch]
        files = {name: each for name, each in {**head.files, path: token}.items() if each}
        self.heads[branch] = State(files, [head])

    def merge(self, source, into, side):
        head, other = self.heads[into], self.heads[source]
        if other in history(head, own=True):
            return set()
        files, conflicts = three_way(self.shared([head], [other]), head.files, other.files, side or ours)
        if side or not conflicts:
            self.heads[into] = State(files, [head, other])
        return conflicts

    def _less_reverted(self, branch, side):
        """The directory with reverted work taken back, the base for the head, and the conflicts on the way."""
        head = self.heads[branch]
        steps, reverted, spared = [], self.reverted(branch), set()
        for apply in reversed(reverted):
            stays = partial(self.shared, [head, *apply.parents], [apply.source])
            steps += [
                [apply.source.files, stays(directory_wins=True)],
                [stays(), stays(directory_wins=False)],
            ]
            spared |= {p for p in differing(*steps[-2]) if p in apply.before or p not in apply.source.files}
        spared -= {path for apply in reverted for path in differing(apply.before, apply.files)}
        apart = self.shared([self.seen], [head], without=reverted)

        def sparing(files):
            """What the user had done before the branch did the same is not taken back."""
            mixed = {**files, **{path: apart.get(path) for path in spared}}
            return {path: token for path, token in mixed.items() if token}

        steps = [list(map(sparing, step)) for step in steps]
        steps.append([sparing(self.shared([self.seen], [head])), head.files])
        files, conflicts, base = self.directory, set(), steps[0][0]
        for (_, stays), (start, _) in pairwise(steps):
            if stays != start:
                files, more = three_way(base, files, stays, side)
                conflicts, base = conflicts | more, start
        return files, base, conflicts

    def reverted(self, branch):
        had = history(self.heads[branch])
        return [
            each for each in self.applies if each.branch == branch and each.stands and each.source not in had
        ]

    def sync(self, branch, side, *, sees_more):
        """`sees_more` says that something which this model does not follow has changed."""
        head, state = self.heads[branch], self.look()
        directory, base, conflicts = self._less_reverted(branch, ours if side is theirs else theirs)
        files, more = three_way(base, head.files, directory, side or ours)
        if (directory != base or conflicts or sees_more) and (side or not conflicts | more):
            self.heads[branch] = State(files, [head, state])
        return conflicts | more

    def apply(self, branch, side, *, writes_more):
        head, reverted = self.heads[branch], self.reverted(branch)
        directory, base, conflicts = self._less_reverted(branch, side or ours)
        files, more = three_way(base, directory, head.files, side or ours)
        wrote = writes_more or files != self.directory
        if (side or not conflicts | more) and (wrote or reverted or head not in history(self.seen)):
            self.seen = Apply(
                files, [self.seen], True, branch=branch, source=head, before=self.directory, wrote=wrote
            )
            self.applies.append(self.seen)
            self.directory = dict(files)
            for apply in reverted:
                apply.replaced_by = self.seen
        return conflicts | more

    def undo(self, branch, side):
        applies = [each for each in self.applies if each.branch == branch and each.stands]
        last = next(each for each in reversed(applies) if each.wrote)
        files, conflicts = three_way(last.files, self.directory, last.before, side or ours)
        if side or not conflicts:
            self.directory = files
            for apply in applies[applies.index(last) :]:
                apply.undone_by = self.look()
        return conflicts
