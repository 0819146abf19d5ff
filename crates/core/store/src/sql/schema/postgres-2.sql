-- The changes of SQLite's format 5, which says what each column holds.
ALTER TABLE users ADD COLUMN disabled bigint NOT NULL DEFAULT 0;

ALTER TABLE tokens ADD COLUMN name text, ADD COLUMN expires bigint, ADD COLUMN last_used bigint;

ALTER TABLE records ADD COLUMN owner bigint, ADD COLUMN lineage bigint NOT NULL DEFAULT 0,
    ADD COLUMN executable bigint NOT NULL DEFAULT 0, ADD COLUMN file_time bigint;
UPDATE records SET owner = users.id FROM users WHERE users.name = records.author;

UPDATE records SET lineage = (random() * 9e18)::bigint;
CREATE TABLE usage (owner bigint PRIMARY KEY, bytes bigint NOT NULL);
INSERT INTO usage SELECT owner, sum(size + 1024) FROM records WHERE owner IS NOT NULL GROUP BY owner;

ALTER TABLE homes ADD COLUMN deleted bigint NOT NULL DEFAULT 0;

CREATE TABLE aliases (
    folded text COLLATE "C" PRIMARY KEY,
    alias text NOT NULL,
    "user" bigint NOT NULL REFERENCES users ON DELETE CASCADE
);
CREATE INDEX aliases_by_user ON aliases ("user");

-- Once in a transaction, even if that has already raised the revision for new facts about a user.
CREATE OR REPLACE FUNCTION revise() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('ppce.revised', true) IS DISTINCT FROM '1' THEN
        PERFORM set_config('ppce.revised', '1', true);
        UPDATE revision SET n = n + 1;
    END IF;
    RETURN NULL;
END $$;
