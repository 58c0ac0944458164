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
_IMAGES = "CREATE TABLE images (key TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID"
# The imports that a store has already join the history of the directory, with a NULL project since it is unknown
# which they were of. Its merges across imports had no true base, and so are grafts.
_DIRECTORY_HISTORY = """
CREATE TABLE directory_states (seq INTEGER PRIMARY KEY, project BLOB, inode TEXT);
ALTER TABLE applies ADD COLUMN inode TEXT;
ALTER TABLE applies ADD COLUMN branch INTEGER;
ALTER TABLE applies ADD COLUMN name TEXT;
ALTER TABLE applies ADD COLUMN position INTEGER;
ALTER TABLE applies ADD COLUMN undone_at INTEGER;
ALTER TABLE applies ADD COLUMN replaced_by INTEGER;
ALTER TABLE applies ADD COLUMN left_out BLOB;
UPDATE applies SET position = (SELECT max(seq) FROM executions);
INSERT INTO directory_states (seq)
SELECT seq FROM executions WHERE kind = 'import' AND info IS NULL AND seq NOT IN (SELECT seq FROM images)
AND snapshot IN (
    SELECT snapshot FROM (SELECT snapshot, kind, min(seq) FROM executions GROUP BY snapshot) WHERE kind = 'import'
);
CREATE TEMP TABLE origins (seq INTEGER PRIMARY KEY, first INTEGER);
CREATE INDEX executions_by_parent ON executions (parent);
WITH RECURSIVE line(seq, first) AS (
    SELECT seq, seq FROM executions WHERE parent IS NULL
    UNION ALL SELECT child.seq, first FROM line JOIN executions child ON child.parent = line.seq
) INSERT INTO origins SELECT * FROM line;
UPDATE executions SET info = CAST(json_set(coalesce(CAST(info AS TEXT), '{}'), '$.graft', json('true')) AS BLOB)
WHERE kind = 'merge' AND (SELECT first FROM origins WHERE origins.seq = parent)
    != (SELECT first FROM origins WHERE origins.seq = other);
DROP INDEX executions_by_parent;
DROP TABLE origins
"""
UPGRADES = (_SCHEMA, _IMAGES, _DIRECTORY_HISTORY)
"""The statements at index N take a store from format N to the next. A new store goes through all of them."""
FORMAT = len(UPGRADES)
