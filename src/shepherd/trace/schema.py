"""The tables of a store, and the upgrades that lead to them."""

_SCHEMA = """
CREATE TABLE objects (
    id BLOB NOT NULL UNIQUE, writer INTEGER NOT NULL, compressed INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE TABLE writers (id INTEGER PRIMARY KEY AUTOINCREMENT, since INTEGER NOT NULL);
CREATE TABLE imports (snapshot BLOB PRIMARY KEY, writer INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE executions (
    seq INTEGER PRIMARY KEY,
    commit_id BLOB NOT NULL,
    parent INTEGER,
    other INTEGER,
    depth INTEGER NOT NULL,
    kind TEXT NOT NULL,
    snapshot BLOB NOT NULL,
    time REAL NOT NULL,
    info BLOB
);
CREATE INDEX executions_by_commit ON executions (commit_id);
CREATE TABLE annotations (
    seq INTEGER NOT NULL, name TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (seq, name)
) WITHOUT ROWID;
CREATE TABLE branches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    head INTEGER NOT NULL,
    start INTEGER NOT NULL,
    settings BLOB NOT NULL
);
CREATE TABLE former_heads (branch INTEGER NOT NULL, head INTEGER NOT NULL, time REAL NOT NULL);
CREATE TABLE handles (
    owner INTEGER NOT NULL, handle TEXT NOT NULL, branch INTEGER NOT NULL, PRIMARY KEY (owner, handle)
) WITHOUT ROWID;
CREATE TABLE in_flight (
    intent INTEGER NOT NULL, branch INTEGER NOT NULL, PRIMARY KEY (intent, branch)
) WITHOUT ROWID;
CREATE TABLE lasting_effects (
    outcome INTEGER PRIMARY KEY, intent INTEGER NOT NULL, compensation TEXT NOT NULL DEFAULT ''
);
CREATE TABLE applies (
    id INTEGER PRIMARY KEY,
    project BLOB NOT NULL,
    source INTEGER NOT NULL,
    ignored INTEGER NOT NULL,
    state TEXT NOT NULL,
    before BLOB NOT NULL,
    after BLOB NOT NULL,
    undo_from BLOB,
    undo_to BLOB
)
"""
UPGRADES = (_SCHEMA, "CREATE TABLE images (key TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID")
"""The statements at index N take a store from format N to the next. A new store goes through all of them."""
FORMAT = len(UPGRADES)
