-- The functions for one table about people. They run for nearly every statement, and PostgreSQL prepares each
-- expression that is reached again in each transaction. So the table's constants are part of their text, and
-- rare cases have a branch of their own. Those that set no search path, which takes time, name the schema of each
-- type and function, and use no operator.

-- Begins a scan for a user who may see one person, and returns the key of that person's row of the people table.
-- It leaves the key and the report in ppce.seen_N, which saves the next function a lookup.
CREATE FUNCTION ppce_rls.only_key_{table}() RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id text := split_part(btrim(current_setting(ppce_rls.secret() || '{group}', true), '{}'), ',', 1);
    found_key text;
BEGIN
    SELECT key INTO found_key FROM ppce_rls.links WHERE user_id = nullif(id, '')::bigint AND key LIKE 'r%';
    IF NOT (FOUND AND ppce_rls.is_open({table})) THEN
        RETURN (ppce_rls.visible_keys({table}, '{group}', false, 'r', false))[1];
    END IF;
    id := set_config('ppce.seen_{table}', id || ' ' || found_key, true);
    RETURN substr(found_key, 2);
END $$;

-- Reports that person, if the row is theirs.
CREATE FUNCTION ppce_rls.read_only_key_{table}(row_key text) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    seen pg_catalog.text := pg_catalog.current_setting('ppce.seen_{table}');
    id pg_catalog.text := pg_catalog.split_part(seen, ' ', 1);
BEGIN
    IF pg_catalog.texteq(seen COLLATE pg_catalog."C", pg_catalog.textcat(pg_catalog.textcat(id, ' r'), row_key)) THEN
        RAISE INFO SQLSTATE 'PP001' USING MESSAGE = pg_catalog.textcat('row {table} ', id);
    ELSIF NOT ppce_rls.read_row_{table}(false, '', ARRAY[pg_catalog.textcat('r', row_key)]) THEN
        RETURN false;
    END IF;
    RETURN pg_catalog.set_config('ppce.seen_{table}', '*', true) IS NOT NULL;
END $$;

-- Begins a scan for a user who may see many people. Returns a time by which a scan of many has found that out.
CREATE FUNCTION ppce_rls.begin_search_{table}() RETURNS timestamptz LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    IF pg_catalog.textne(pg_catalog.current_setting('ppce.seen_{table}'), '') OR NOT ppce_rls.has_own_role() THEN
        IF NOT ppce_rls.begin_scan({table}, false) THEN
            PERFORM ppce_rls.refuse('the role is not the one that ppce has set');
        END IF;
    END IF;
    RETURN pg_catalog.timestamptz_pl_interval(pg_catalog.clock_timestamp(), '15 ms');
END $$;

-- Decides whether a row about the people with these keys is visible, and reports them if it is. `mark` stands
-- for the row in ppce.seen_N. With `may_search`, a long list there becomes "*". The cost makes the planner
-- choose the plan that examines the fewest rows, because each counts as read.
CREATE FUNCTION ppce_rls.read_row_{table}(may_search boolean, mark text, keys text[]) RETURNS boolean
LANGUAGE plpgsql COST 4000 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    people text := current_setting(ppce_rls.secret() || '{group}', true);
    seen text := mark || current_setting('ppce.seen_{table}');
    one_key text COLLATE "C";
    id bigint;
    ids bigint[];
BEGIN
    FOREACH one_key IN ARRAY keys LOOP
        SELECT user_id INTO id FROM ppce_rls.links WHERE key = one_key;
        IF {is_people} AND id = ppce_rls.current_id() THEN
            CONTINUE;
        ELSIF ppce_rls.is_among(id, people) AND ppce_rls.is_open({table}) THEN
            ids := ids || id;
        ELSIF NOT EXISTS (SELECT FROM ppce_rls.links WHERE key = one_key AND user_id IS NULL AND closed IS NULL
                          AND added_in = pg_current_xact_id_if_assigned()) THEN
            RETURN false;
        END IF;
    END LOOP;
    IF ids IS NOT NULL THEN
        RAISE INFO SQLSTATE 'PP001' USING MESSAGE = 'row {table} ' || array_to_string(ids, ' ');
    ELSIF one_key IS NULL THEN
        RETURN false;
    ELSE
        RAISE INFO SQLSTATE 'PP001' USING MESSAGE = 'scan {table}';
    END IF;
    IF octet_length(seen) > 512 THEN
        IF octet_length(seen) - octet_length(replace(seen, chr(1), '')) > 2 * 256 THEN
            seen := CASE WHEN may_search THEN '*' ELSE mark END;
        END IF;
    END IF;
    RETURN set_config('ppce.seen_{table}', seen, true) IS NOT NULL;
END $$;

-- The same for a row with one integer or UUID as its key, with a shortcut for a statement's first row.
CREATE FUNCTION ppce_rls.read_key_{table}(may_search boolean, value text) RETURNS boolean
LANGUAGE plpgsql COST 4000 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    people text := current_setting(ppce_rls.secret() || '{group}', true);
    id bigint;
BEGIN
    IF current_setting('ppce.seen_{table}') = '' THEN
        SELECT user_id INTO id FROM ppce_rls.links WHERE key = 'r' || value;
        IF ppce_rls.is_among(id, people) AND ppce_rls.is_open({table}) AND NOT ({is_people} AND id = ppce_rls.current_id())
        THEN
            RAISE INFO SQLSTATE 'PP001' USING MESSAGE = 'row {table} ' || id::text;
            RETURN set_config('ppce.seen_{table}', chr(1) || value || chr(1), true) IS NOT NULL;
        END IF;
    END IF;
    RETURN ppce_rls.read_row_{table}(may_search, chr(1) || value || chr(1), ARRAY['r' || value]);
END $$;
