-- ppce's own tables. They are a stored format, and outlast the policies.
CREATE SCHEMA IF NOT EXISTS ppce_rls;

CREATE TABLE IF NOT EXISTS ppce_rls.installation (
    secret text NOT NULL, -- the start of the names of the settings that hold a clearance
    format integer NOT NULL,
    state text NOT NULL, -- open, migrating or removed
    password text NOT NULL, -- of the login role
    roles text[] NOT NULL DEFAULT '{}', -- the login role first
    secured regclass[] NOT NULL DEFAULT '{}', -- where ppce has turned on row security or security_invoker
    steps jsonb NOT NULL DEFAULT '{}', -- a hash of each step that was applied
    objects jsonb NOT NULL DEFAULT '{}', -- a hash of each policy, grant, trigger and function afterwards
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only)
);

-- Links people to ppce's users. A link with neither a user nor a reason is waiting for one.
CREATE TABLE IF NOT EXISTS ppce_rls.links (
    key text COLLATE "C" PRIMARY KEY, -- "r" and the key of a row of the people table, or "n" and a name
    name text NOT NULL,
    user_id bigint,
    user_name text, -- shows whether the id is still that of the same user
    closed text, -- why it stays without a user: collision, removed, invalid or renamed
    added_in xid8 -- until its commit, only the transaction that adds a person sees them
);
CREATE INDEX IF NOT EXISTS links_by_user ON ppce_rls.links (user_id);
CREATE UNIQUE INDEX IF NOT EXISTS one_row_for_each_user ON ppce_rls.links (user_id) WHERE key LIKE 'r%';
CREATE INDEX IF NOT EXISTS links_waiting ON ppce_rls.links (added_in) WHERE user_id IS NULL AND closed IS NULL;

-- Says who wrote each row of a private table.
CREATE TABLE IF NOT EXISTS ppce_rls.private_rows (
    table_name text COLLATE "C",
    key text COLLATE "C", -- the primary key, as a JSON array
    user_id bigint,
    user_name text,
    label jsonb,
    digest text DEFAULT '', -- of the label; null until the commit, when the label is known
    added_in xid8,
    PRIMARY KEY (table_name, key)
);
CREATE INDEX IF NOT EXISTS private_rows_waiting ON ppce_rls.private_rows (added_in) WHERE digest IS NULL;
