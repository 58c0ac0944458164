"""Real processes that write to one store and collect its garbage, in a set order, and are killed at chosen writes."""

import multiprocessing
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random

from shepherd.trace import events
from shepherd.trace.layout import project_of
from shepherd.trace.storage.fsck import fsck
from shepherd.trace.storage.objects import digest
from shepherd.trace.store import Store

from . import writer
from .harness import expect
from .shrink import without_runs
from .spelling import make
from .writer import KEYS

place = None
_VERBS = {
    "start": 2,
    "crash": 2,
    "put": 6,
    "commit": 6,
    "fork": 2,
    "discard": 2,
    "apply": 1,
    "undo": 1,
    "prune": 4,
}
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([writer.__name__])


def generate(seed):
    random = Random(seed)
    return [
        {
            "verb": verb,
            "writer": random.randrange(6),
            "choice": random.randrange(1 << 30),
            "dies_after": random.randrange(8) if random.random() < 0.15 else None,
        }
        for verb in random.choices(list(_VERBS), list(_VERBS.values()), k=random.randint(12, 28))
    ]


smaller = without_runs


class _Process:
    def __init__(self, number, store):
        self.number, self.holds, self.is_paused = number, set(), False
        self._connection, theirs = _processes.Pipe()
        with closing(theirs):
            self._process = _processes.Process(
                target=writer.serve, args=(store.graph.layout.project, store.path, theirs)
            )
            self._process.start()
        self._connection.recv()

    def ask(self, verb, fields, dies_after):
        self._connection.send((verb, fields, dies_after))
        try:
            return self._connection.recv()
        except EOFError:
            return "killed"

    def kill(self):
        self._process.kill()
        self._process.join()
        self._connection.close()


class _System:
    """The real store and its writers. Each move gives the model's operations that it came to."""

    def __init__(self, store):
        self._store, self.alive, self._started, self._branches = store, [], 0, 1
        first = store.graph.append(None, events.Imported(), writer.state_with(store, []))
        store.refs.create("b0", "", first.seq, {})
        self._first_writer = store.graph.objects.writers.own + 1
        store.graph.objects.writers.close()  # From here on this process only reads.
        self._objects = {}
        self.state = self._read()

    def _read(self):
        graph, rows = self._store.graph, self._store.graph.database.rows
        stamps = {key: number - self._first_writer for key, number in rows("SELECT id, writer FROM objects")}
        commits = [seq - 1 for (seq,) in rows("SELECT seq FROM executions ORDER BY seq")]
        for number in set(commits) - self._objects.keys():
            self._objects[number] = sorted(
                map(int, graph.trees.entries(project_of(graph.trees, graph.get(number + 1).root)))
            )
        heads = {each.name: each.head - 1 for each in self._store.refs.all()}
        self._branches += f"b{self._branches}" in heads
        return {
            "objects": [stamps.get(digest(writer.content(key))) for key in KEYS],
            "commits": [[number, self._objects[number]] for number in commits],
            "branches": [heads.get(f"b{number}") for number in range(self._branches)],
            "applies": [
                seq - 1 for (seq,) in rows("SELECT source FROM applies WHERE state != 'undone' ORDER BY id")
            ],
        }

    def _fields(self, verb, process, random):
        """A commit may be one that has been pruned, and a branch one that has been discarded."""
        branch, commit = random.randrange(self._branches), random.choice(list(self._objects))
        if verb == "commit":
            other = commit if random.random() < 0.25 else None
            inherited = (self._objects.get(each, []) for each in (self.state["branches"][branch], other))
            objects = [key for key in sorted(process.holds.union(*inherited)) if random.random() < 0.7]
            return {"branch": branch, "objects": objects, "other": other}
        return {
            "put": {"key": random.choice(KEYS)},
            "fork": {"commit": commit, "branch": self._branches},
            "discard": {"branch": branch},
            "apply": {"commit": commit, "objects": sorted(process.holds)},
        }.get(verb, {})

    def _kill(self, process):
        process.kill()
        self.alive.remove(process)
        return make("crash", writer=process.number)

    def play(self, move):
        """The verb, what came of it, and the operations."""
        if move["verb"] == "start" or not self.alive:
            self.alive.append(_Process(self._started, self._store))
            self._started += 1
            return "start", "done", ["start"]
        process = self.alive[move["writer"] % len(self.alive)]
        if move["verb"] == "crash":
            return "crash", "during gc" if process.is_paused else "done", [self._kill(process)]
        verb = "sweep" if process.is_paused else move["verb"]
        fields = self._fields(verb, process, Random(move["choice"]))
        word, before = process.ask(verb, fields, move["dies_after"]), self.state
        self.state, process.is_paused = self._read(), word == "paused"
        sweep = [make("sweep", batch=list(KEYS)), "endSweep"]
        writes = sweep if verb == "sweep" else [make(verb, **fields) if fields else verb]
        if verb == "prune" and word == "done":  # It found no object to remove.
            writes += sweep
        if verb == "put":
            process.holds.add(fields["key"])
        if word == "killed" and self.state == before:
            return verb, "killed before it took effect", [self._kill(process)]
        ops = [make("write", writer=process.number, write=each) for each in writes]
        if word == "killed":
            return verb, "killed after it took effect", [*ops, self._kill(process)]
        return verb, word, ops


async def check(model, _, moves, counts):
    with tempfile.TemporaryDirectory(prefix="difftest-") as directory:
        (project := Path(directory, "project")).mkdir()
        with Store(project, store=Path(directory, "store"), create=True) as store:
            system = _System(store)
            try:
                played = [(*system.play(move), system.state, len(system.alive)) for move in moves]
            finally:
                for process in system.alive:
                    process.kill()
            problems = fsck(store, lambda *_: None).problems
    expected = model.play("storage", keys=list(KEYS), groups=[ops for _, _, ops, _, _ in played])
    earlier = played[0][3] if played else {}
    for number, ((verb, word, ops, state, alive), after) in enumerate(zip(played, expected, strict=True)):
        expect(f"whether move {number}, {ops}, was refused", after.pop("refused"), word == "refused")
        expect(f"the store after move {number}, {ops}", after, state)
        counts[verb, word] += 1
        if verb in ("prune", "sweep"):
            counts["gc", "steps beside another writer"] += alive > 1
            counts["gc", "commits removed"] += len(earlier["commits"]) - len(state["commits"])
            counts["gc", "objects removed"] += state["objects"].count(None) - earlier["objects"].count(None)
        earlier = state
    expect("what fsck finds", [], problems)
