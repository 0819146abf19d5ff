-- AUTOINCREMENT keeps an id from being reused: homes and tags are bound to it.
CREATE TABLE users (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    folded TEXT NOT NULL UNIQUE, -- the name as it is compared
    level TEXT,
    roles TEXT NOT NULL, -- a JSON array
    password TEXT -- a PHC string
) STRICT;

CREATE TABLE tokens (
    digest BLOB PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    user INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    created INTEGER NOT NULL
) STRICT;
CREATE INDEX tokens_by_user ON tokens (user);

CREATE TABLE sessions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    user INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    expires INTEGER NOT NULL
) STRICT;
CREATE INDEX sessions_by_user ON sessions (user);
CREATE INDEX sessions_by_expiry ON sessions (expires);

-- A cookie stands for a session on one host only.
CREATE TABLE cookies (
    digest BLOB PRIMARY KEY,
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    host TEXT NOT NULL
) STRICT;
CREATE INDEX cookies_by_session ON cookies (session, host);

CREATE TABLE apps (
    name TEXT PRIMARY KEY,
    settings TEXT NOT NULL -- a JSON object with the keys of an [apps.NAME] table
) STRICT;

-- A running server watches this number, and checks all open streams again when it rises.
CREATE TABLE revision (n INTEGER NOT NULL) STRICT;
INSERT INTO revision VALUES (0);
CREATE TRIGGER user_changed AFTER UPDATE ON users BEGIN UPDATE revision SET n = n + 1; END;
CREATE TRIGGER user_removed AFTER DELETE ON users BEGIN UPDATE revision SET n = n + 1; END;
CREATE TRIGGER token_removed AFTER DELETE ON tokens BEGIN UPDATE revision SET n = n + 1; END;
CREATE TRIGGER cookie_removed AFTER DELETE ON cookies BEGIN UPDATE revision SET n = n + 1; END;
CREATE TRIGGER app_added AFTER INSERT ON apps BEGIN UPDATE revision SET n = n + 1; END;
CREATE TRIGGER app_removed AFTER DELETE ON apps BEGIN UPDATE revision SET n = n + 1; END;
