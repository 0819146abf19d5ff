-- What a user sees of her sessions. The handle is random, so that it tells her nothing of others.
ALTER TABLE sessions ADD COLUMN handle TEXT;
ALTER TABLE sessions ADD COLUMN created INTEGER; -- null for one from before this format
UPDATE sessions SET handle = lower(hex(randomblob(8)));
CREATE TRIGGER session_opened AFTER INSERT ON sessions BEGIN
    UPDATE sessions SET handle = lower(hex(randomblob(8))), created = unixepoch() WHERE id = new.id;
END;

-- In a cluster, the node that has it.
ALTER TABLE homes ADD COLUMN node TEXT;

-- Each carries a session from the portal to an app's host, once.
CREATE TABLE passes (
    digest BLOB PRIMARY KEY,
    content TEXT NOT NULL, -- a JSON object
    expires INTEGER NOT NULL
) STRICT;
CREATE INDEX passes_by_expiry ON passes (expires);
