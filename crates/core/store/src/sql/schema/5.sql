-- 1 if the user may not sign in or use any credential.
ALTER TABLE users ADD COLUMN disabled INTEGER NOT NULL DEFAULT 0;

-- Both times are in seconds since 1970. A token without `expires` lasts until it is revoked.
ALTER TABLE tokens ADD COLUMN name TEXT;
ALTER TABLE tokens ADD COLUMN expires INTEGER;
ALTER TABLE tokens ADD COLUMN last_used INTEGER;

-- The user whose quota the row counts against. It is null for an operator or a release.
ALTER TABLE records ADD COLUMN owner INTEGER;
-- A random number that an append keeps, and that every other write replaces.
ALTER TABLE records ADD COLUMN lineage INTEGER NOT NULL DEFAULT 0;
-- What an app has set through /data: 1 if the file is executable, and a modification time in nanoseconds since 1970.
ALTER TABLE records ADD COLUMN executable INTEGER NOT NULL DEFAULT 0;
ALTER TABLE records ADD COLUMN file_time INTEGER;
UPDATE records SET owner = users.id FROM users WHERE users.name = records.author;
UPDATE records SET lineage = random();

-- For each owner, the sizes of their records, plus 1,024 bytes for each row.
CREATE TABLE usage (owner INTEGER PRIMARY KEY, bytes INTEGER NOT NULL) STRICT;
INSERT INTO usage SELECT owner, sum(size + 1024) FROM records WHERE owner IS NOT NULL GROUP BY owner;

-- 1 once its files have been deleted. Such a home is also set aside.
ALTER TABLE homes ADD COLUMN deleted INTEGER NOT NULL DEFAULT 0;

-- Further names by which the paths of apps name a person, such as a patient number.
CREATE TABLE aliases (
    folded TEXT PRIMARY KEY, -- the alias as it is compared
    alias TEXT NOT NULL,
    user INTEGER NOT NULL REFERENCES users ON DELETE CASCADE
) STRICT;
CREATE INDEX aliases_by_user ON aliases (user);

-- The audit entries of writes that were committed without a sync, as JSON. The next durable transaction moves them to
-- the audit log.
CREATE TABLE unlogged (id INTEGER PRIMARY KEY, entry TEXT NOT NULL) STRICT;
