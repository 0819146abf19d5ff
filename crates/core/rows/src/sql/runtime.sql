-- The functions that the policies and triggers call. Instances have no right to this schema, so they cannot
-- name them. `tbl` is a table's position among the declared ones, `grp` the end of the name of the setting
-- with its set of people, and `is_people` whether the user's own row is open whatever that set is.
--
-- The setting ppce.seen_N lists the rows of table N that the current statement has reported, or is "*" once
-- it has reported everybody within the clearance. It only saves work.

-- Tests a set of people, which is an array or a bitmap with six bits in each character.
CREATE FUNCTION ppce_rls.is_among(id bigint, people text) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN ascii(people) = ascii('{') THEN id = ANY (people::bigint[])
            WHEN id / 6 < octet_length(people)
            THEN (get_byte(textsend(people), (id / 6)::integer) - ascii('0')) & (1 << (id % 6)::integer) <> 0
            ELSE false END;

-- PostgreSQL calls this only once, as it plans an expression in another function. No policy may call it, because
-- an instance's plan must not hold the secret.
CREATE FUNCTION ppce_rls.secret() RETURNS text LANGUAGE sql IMMUTABLE
RETURN (SELECT secret FROM ppce_rls.installation);

CREATE FUNCTION ppce_rls.is_open(tbl integer) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(strpos(current_setting(ppce_rls.secret() || 'tables', true), ',' || tbl::text || ',') > 0, false);

CREATE FUNCTION ppce_rls.current_id() RETURNS bigint LANGUAGE sql STABLE
RETURN nullif(current_setting(ppce_rls.secret() || 'user', true), '')::bigint;

CREATE FUNCTION ppce_rls.has_own_role() RETURNS boolean LANGUAGE sql STABLE
RETURN current_setting(ppce_rls.secret() || 'role', true) IS NOT DISTINCT FROM current_setting('role');

-- Runs once before a scan of a table. With `joins`, the scan needs the table's levels and compartments.
CREATE FUNCTION ppce_rls.begin_scan(tbl integer, joins boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('ppce.seen_' || tbl::text) <> '' THEN
        PERFORM set_config('ppce.seen_' || tbl::text, '', true);
    END IF;
    IF NOT joins THEN
        RETURN ppce_rls.has_own_role();
    ELSIF ppce_rls.has_own_role() AND ppce_rls.is_open(tbl) THEN
        RAISE INFO 'open %', tbl USING ERRCODE = 'PP001';
        RETURN true;
    END IF;
    RAISE INFO 'scan %', tbl USING ERRCODE = 'PP001';
    RETURN false;
END $$;

-- The keys of the links that are within the clearance. With `kind`, it returns only those that start with that
-- letter, without it. With `reports`, they all count as read, and otherwise a scan begins.
CREATE FUNCTION ppce_rls.visible_keys(tbl integer, grp text, is_people boolean, kind text, reports boolean)
RETURNS text[] LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    people text;
    listed bigint[];
    bits bytea;
    me bigint;
    keys text[];
    ids bigint[];
BEGIN
    people := CASE WHEN ppce_rls.is_open(tbl) THEN current_setting(ppce_rls.secret() || grp, true) ELSE '{}' END;
    me := CASE WHEN is_people THEN ppce_rls.current_id() END;
    IF ascii(people) = ascii('{') THEN
        listed := people::bigint[] || me;
        SELECT array_agg(substr(key, 1 + length(kind))), array_agg(user_id) INTO keys, ids FROM ppce_rls.links
        WHERE user_id = ANY (listed) AND starts_with(key, kind);
    ELSE
        -- This is `is_among`, with the bitmap decoded once.
        bits := textsend(people);
        SELECT array_agg(substr(key, 1 + length(kind))), array_agg(user_id) INTO keys, ids FROM ppce_rls.links
        WHERE starts_with(key, kind) AND (user_id = me OR CASE WHEN user_id / 6 < length(bits)
            THEN (get_byte(bits, (user_id / 6)::integer) - ascii('0')) & (1 << (user_id % 6)::integer) <> 0 END);
    END IF;
    IF reports THEN
        RAISE INFO USING ERRCODE = 'PP001',
            MESSAGE = concat('search ', tbl, ' ', array_to_string(array_remove(ids, me), ' '));
    ELSE
        people := set_config('ppce.seen_' || tbl::text, '', true);
    END IF;
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        keys := keys || ARRAY(
            SELECT substr(key, 1 + length(kind)) FROM ppce_rls.links WHERE starts_with(key, kind)
            AND user_id IS NULL AND closed IS NULL AND added_in = pg_current_xact_id_if_assigned());
    END IF;
    RETURN coalesce(keys, '{}');
END $$;

-- For a scan of many rows, reports everybody within the clearance, and returns their keys. Few scans call it,
-- so its cost must not count in a plan.
CREATE FUNCTION ppce_rls.searched_keys(tbl integer, grp text, is_people boolean, kind text) RETURNS SETOF text
LANGUAGE plpgsql COST 1 ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT unnest(ppce_rls.visible_keys(tbl, grp, is_people, kind, true));
END $$;

-- The same for integer keys, as an array that is true at each of them. That is ten times faster to test than a
-- hash table. Returns null if the keys are too far apart.
CREATE FUNCTION ppce_rls.searched_flags(tbl integer, grp text, is_people boolean) RETURNS boolean[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    keys bigint[] := ppce_rls.visible_keys(tbl, grp, is_people, 'r', true);
    low bigint;
    high bigint;
    flags boolean[];
    key bigint;
BEGIN
    SELECT min(each), max(each) INTO low, high FROM unnest(keys) AS each;
    IF low >= 0 AND high < 2000000000 AND high - low < 4000000 THEN
        flags := array_fill(false, ARRAY[high - low + 1]::integer[], ARRAY[low]::integer[]);
        FOREACH key IN ARRAY keys LOOP
            flags[key] := true;
        END LOOP;
    END IF;
    RETURN flags;
END $$;

-- The key of the user's own row of a people table that has no category.
CREATE FUNCTION ppce_rls.own_key(tbl integer) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE INFO 'scan %', tbl USING ERRCODE = 'PP001';
    RETURN (SELECT substr(key, 2) FROM ppce_rls.links WHERE user_id = ppce_rls.current_id() AND key LIKE 'r%');
END $$;

-- Decides whether a row of a private table is visible, and reports its label if it is.
CREATE FUNCTION ppce_rls.read_private(tbl integer, name text, row_key text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    writer record;
    seen text := current_setting('ppce.seen_' || tbl::text);
BEGIN
    SELECT label, digest, added_in INTO writer FROM ppce_rls.private_rows
    WHERE table_name = name AND key = row_key AND user_id = ppce_rls.current_id();
    IF NOT FOUND THEN
        RETURN false;
    ELSIF writer.digest IS NULL THEN
        RETURN coalesce(writer.added_in = pg_current_xact_id_if_assigned(), false);
    ELSIF writer.digest = '' OR strpos(seen, writer.digest) > 0 THEN
        RETURN true;
    ELSIF (writer.label - 'people' <@ current_setting(ppce_rls.secret() || 'tags')::jsonb) IS NOT TRUE OR EXISTS (
        SELECT FROM jsonb_each(writer.label -> 'people') AS category,
            current_setting(ppce_rls.secret() || 'c' || encode(convert_to(category.key, 'UTF8'), 'hex'), true) AS people,
            jsonb_array_elements(category.value) AS person
        WHERE ppce_rls.is_among(person::bigint, people) IS NOT TRUE
    ) THEN
        RETURN false;
    END IF;
    RAISE INFO USING ERRCODE = 'PP001', MESSAGE = concat('private ', tbl, ' ', writer.label);
    seen := set_config('ppce.seen_' || tbl::text, writer.digest || left(seen, 4096), true);
    RETURN true;
END $$;

-- Reports a written row. ppce decides the write before it lets the transaction commit, which it can only do
-- if it knows that the statement may write.
CREATE FUNCTION ppce_rls.write_row(tbl integer, verb text, is_excepted boolean, keys text[]) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    people text;
BEGIN
    IF current_setting(ppce_rls.secret() || 'writing', true) IS DISTINCT FROM 'on' THEN
        RAISE insufficient_privilege USING MESSAGE = 'ppce cannot judge this write, because it did not expect one',
            HINT = 'If a function writes, list it in the database''s `functions` in ppce.toml.';
    END IF;
    SELECT string_agg(CASE
        WHEN wanted = '^' THEN wanted
        WHEN user_id IS NOT NULL THEN user_id::text
        WHEN closed IS NULL AND added_in = pg_current_xact_id_if_assigned()
        THEN encode(convert_to(key, 'UTF8'), 'hex') || ':' || encode(convert_to(name, 'UTF8'), 'hex')
        ELSE '?' END, ' ')
    INTO people FROM unnest(keys) AS wanted LEFT JOIN LATERAL (SELECT * FROM ppce_rls.links WHERE key = wanted LIMIT 1) AS link ON true;
    RAISE INFO USING ERRCODE = 'PP001', MESSAGE = concat_ws(' ', verb, tbl, coalesce(is_excepted, false), people);
    RETURN true;
END $$;

CREATE FUNCTION ppce_rls.refuse(why text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE = why;
END $$;

CREATE FUNCTION ppce_rls.refuse_cascade() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING HINT = 'Give that table a `write` rule in ppce.toml, and run `ppce db apply`.',
        MESSAGE = pg_catalog.format('the change would cascade to the table %I, which instances cannot write', TG_TABLE_NAME);
END $$;

-- Gives a new row of the people table a link. The upsert waits for another transaction with the same key. A
-- link whose row is gone is kept only if the owner loads the same row again.
CREATE FUNCTION ppce_rls.add_person(row_key text, row_name text, is_instance boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT ppce_rls.has_person(row_key) THEN
        INSERT INTO ppce_rls.links (key, name, added_in) VALUES (row_key, row_name, pg_current_xact_id())
        ON CONFLICT (key) DO UPDATE SET name = links.name WHERE false;
        IF NOT FOUND AND NOT ppce_rls.has_person(row_key) THEN
            UPDATE ppce_rls.links
            SET name = row_name, user_id = NULL, user_name = NULL, closed = NULL, added_in = pg_current_xact_id()
            WHERE key = row_key AND (is_instance OR name <> row_name);
        END IF;
    END IF;
END $$;

-- Follows the owner's change of a person's key or name. The row stays with its user.
CREATE FUNCTION ppce_rls.change_person(old_key text, row_key text, row_name text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM ppce_rls.links WHERE key = row_key AND key <> old_key;
    UPDATE ppce_rls.links SET key = row_key, name = row_name, closed = NULL WHERE key = old_key;
$$;

CREATE FUNCTION ppce_rls.add_name(row_name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO ppce_rls.links (key, name, added_in) SELECT 'n' || row_name, row_name, pg_current_xact_id()
    WHERE row_name IS NOT NULL AND NOT EXISTS (SELECT FROM ppce_rls.links WHERE key = 'n' || row_name)
    ON CONFLICT DO NOTHING;
END $$;

-- Links a person to a user. Returns false if the user has another row of the people table.
CREATE FUNCTION ppce_rls.link(row_key text, id bigint, linked_name text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF row_key LIKE 'r%' THEN
        DELETE FROM ppce_rls.links WHERE user_id = id AND key LIKE 'r%' AND NOT ppce_rls.has_person(key);
        IF EXISTS (SELECT FROM ppce_rls.links WHERE user_id = id AND key LIKE 'r%' AND key <> row_key) THEN
            RETURN false;
        END IF;
    END IF;
    UPDATE ppce_rls.links SET user_id = id, user_name = linked_name, closed = NULL WHERE key = row_key;
    RETURN true;
END $$;

-- Gives a private row to the instance's user, or to nobody if the owner writes it.
CREATE FUNCTION ppce_rls.claim_private(name text, row_key text, is_instance boolean, is_labelled boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE ppce_rls.private_rows SET
        user_id = CASE WHEN is_instance THEN ppce_rls.current_id() END,
        user_name = CASE WHEN is_instance THEN current_setting(ppce_rls.secret() || 'name', true) END,
        label = NULL,
        digest = CASE WHEN is_instance AND is_labelled THEN NULL ELSE '' END,
        added_in = pg_current_xact_id()
    WHERE table_name = name AND key = row_key;
END $$;

-- ppce calls this on an instance's connection just before a commit. It links the people whom the transaction
-- has added, labels the private rows that it has written, and lets it write no more.
CREATE SCHEMA ppce_commit;
CREATE FUNCTION ppce_commit.finish(proof text, people jsonb, row_label jsonb, row_digest text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    transaction xid8 := pg_current_xact_id_if_assigned();
    person record;
BEGIN
    IF NOT EXISTS (SELECT FROM ppce_rls.installation WHERE secret = proof) THEN
        PERFORM ppce_rls.refuse('only ppce may call this function');
    END IF;
    -- An insert that was skipped, as with ON CONFLICT, leaves a link without a row.
    DELETE FROM ppce_rls.links WHERE user_id IS NULL AND closed IS NULL AND added_in = transaction
    AND key LIKE 'r%' AND NOT ppce_rls.has_person(key);
    FOR person IN
        SELECT added.* FROM jsonb_to_recordset(people) AS added (key text, name text, user_id bigint, user_name text)
        JOIN ppce_rls.links USING (key, name) WHERE links.user_id IS NULL AND added_in = transaction
    LOOP
        IF NOT ppce_rls.link(person.key, person.user_id, person.user_name) THEN
            PERFORM ppce_rls.refuse(format('the person %L has a row already, under another spelling', person.name));
        END IF;
    END LOOP;
    UPDATE ppce_rls.private_rows SET label = row_label, digest = row_digest
    WHERE digest IS NULL AND added_in = transaction;
    PERFORM set_config(proof || 'writing', '', true);
END $$;
