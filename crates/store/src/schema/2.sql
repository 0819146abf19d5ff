CREATE TABLE relations (
    user INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    relation TEXT NOT NULL,
    person INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    PRIMARY KEY (user, relation, person)
) STRICT, WITHOUT ROWID;
CREATE INDEX relations_by_person ON relations (person);

CREATE TABLE consents (
    person INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    purpose TEXT NOT NULL,
    PRIMARY KEY (person, purpose)
) STRICT, WITHOUT ROWID;

CREATE TABLE emergencies (
    user INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    person INTEGER NOT NULL,
    expires INTEGER NOT NULL, -- milliseconds since 1970
    PRIMARY KEY (user, person)
) STRICT, WITHOUT ROWID;

-- The revision at which each user, or a fact about her, last changed.
CREATE TABLE changed (user INTEGER PRIMARY KEY, revision INTEGER NOT NULL) STRICT;
CREATE INDEX changed_by_revision ON changed (revision);
INSERT INTO changed SELECT id, 0 FROM users;

-- Users who were removed. Their records stay until they are erased.
CREATE TABLE departed (id INTEGER PRIMARY KEY, name TEXT NOT NULL, folded TEXT NOT NULL) STRICT;
CREATE INDEX departed_by_name ON departed (folded);

-- The label that each collection's records were stored under.
CREATE TABLE collections (
    name TEXT PRIMARY KEY,
    levels TEXT NOT NULL, -- these three are JSON arrays
    tags TEXT NOT NULL,
    categories TEXT NOT NULL
) STRICT;

-- A key that ends in a slash is a folder, and each folder above a record has such a row.
CREATE TABLE records (
    collection TEXT NOT NULL,
    person INTEGER NOT NULL, -- 0 in a collection that is not about people
    key TEXT NOT NULL,
    content_type TEXT NOT NULL,
    size INTEGER NOT NULL,
    version BLOB NOT NULL, -- the first half of the body's SHA-256
    author TEXT,
    modified INTEGER NOT NULL, -- milliseconds since 1970
    file TEXT, -- a long body is this file in bodies/
    bytes BLOB, -- and a short one is here
    UNIQUE (collection, person, key)
) STRICT;
CREATE INDEX records_by_file ON records (file) WHERE file IS NOT NULL;

CREATE TABLE homes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    app TEXT NOT NULL,
    user INTEGER NOT NULL,
    folder TEXT NOT NULL UNIQUE, -- under homes/
    set_aside INTEGER -- when, in seconds since 1970
) STRICT;
CREATE UNIQUE INDEX homes_in_use ON homes (app, user) WHERE set_aside IS NULL;

CREATE TABLE home_tags (
    home INTEGER NOT NULL REFERENCES homes ON DELETE CASCADE,
    tag TEXT NOT NULL, -- level:NAME, compartment:NAME or person:ID:CATEGORY
    PRIMARY KEY (home, tag)
) STRICT, WITHOUT ROWID;

CREATE TABLE budgets (
    person INTEGER PRIMARY KEY,
    spent INTEGER NOT NULL -- epsilon in millionths, over all releases
) STRICT;

CREATE TABLE schedules (
    release TEXT PRIMARY KEY,
    last INTEGER NOT NULL -- milliseconds since 1970
) STRICT;
