-- ppce's own tables in format 1, as `db remove` has left them. The data is synthetic. This file never changes.
CREATE SCHEMA ppce_rls;
CREATE TABLE ppce_rls.installation (
    secret text NOT NULL,
    format integer NOT NULL,
    state text NOT NULL,
    password text NOT NULL,
    roles text[] DEFAULT '{}'::text[] NOT NULL,
    secured regclass[] DEFAULT '{}'::regclass[] NOT NULL,
    steps jsonb DEFAULT '{}'::jsonb NOT NULL,
    objects jsonb DEFAULT '{}'::jsonb NOT NULL,
    is_only boolean DEFAULT true NOT NULL,
    CONSTRAINT installation_is_only_check CHECK (is_only)
);
CREATE TABLE ppce_rls.links (
    key text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL,
    user_id bigint,
    user_name text,
    closed text,
    added_in xid8
);
CREATE TABLE ppce_rls.private_rows (
    table_name text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    user_id bigint,
    user_name text,
    label jsonb,
    digest text DEFAULT ''::text,
    added_in xid8
);
INSERT INTO ppce_rls.installation VALUES ('ppce.k2b26745150256b82becfd5bd21941aad_', 1, 'removed', 'da19a6e61857e43134391fd9d1573205', '{}', '{}', '{}', '{}', true);
INSERT INTO ppce_rls.links VALUES ('r2', 'bob', 2, 'bob', NULL, NULL);
INSERT INTO ppce_rls.links VALUES ('r3', 'mia', 3, 'mia', NULL, NULL);
INSERT INTO ppce_rls.links VALUES ('r4', 'Rita', NULL, NULL, 'collision', NULL);
INSERT INTO ppce_rls.links VALUES ('r5', 'rita', NULL, NULL, 'collision', NULL);
INSERT INTO ppce_rls.links VALUES ('r1', 'alicia', 1, 'alice', NULL, NULL);
INSERT INTO ppce_rls.private_rows VALUES ('public.draft', '["1"]', 3, 'mia', '{"levels": [], "people": {"medical": [1]}, "compartments": []}', 'd7a92ac3d8e1401b1e8e852a15a85d91a2ed2aba2fbe196a59aab45e5b9aa34e', '730');
INSERT INTO ppce_rls.private_rows VALUES ('public.session', '["k"]', 2, 'bob', NULL, '', '731');
ALTER TABLE ONLY ppce_rls.installation
    ADD CONSTRAINT installation_pkey PRIMARY KEY (is_only);
ALTER TABLE ONLY ppce_rls.links
    ADD CONSTRAINT links_pkey PRIMARY KEY (key);
ALTER TABLE ONLY ppce_rls.private_rows
    ADD CONSTRAINT private_rows_pkey PRIMARY KEY (table_name, key);
CREATE INDEX links_by_user ON ppce_rls.links USING btree (user_id);
CREATE INDEX links_waiting ON ppce_rls.links USING btree (added_in) WHERE ((user_id IS NULL) AND (closed IS NULL));
CREATE UNIQUE INDEX one_row_for_each_user ON ppce_rls.links USING btree (user_id) WHERE (key ~~ 'r%'::text);
CREATE INDEX private_rows_waiting ON ppce_rls.private_rows USING btree (added_in) WHERE (digest IS NULL);
