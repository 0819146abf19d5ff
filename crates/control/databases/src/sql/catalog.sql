-- Describes the database as `rows::Catalog`. $1 has ppce's roles, and $2 the relations that ppce has secured.
WITH schemas AS (
    SELECT oid, nspname FROM pg_namespace 
    WHERE nspname !~ '^(pg_toast|pg_temp|ppce_(rls|commit)$|ppce_scratch_)' OR nspname = current_schema()
), relations AS (
    SELECT c.*, nspname, CASE WHEN relispartition THEN pg_partition_root(c.oid)::oid END AS root
    FROM pg_class c JOIN schemas n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND nspname NOT IN ('pg_catalog', 'information_schema')
), definers AS (
    SELECT p.oid, proname FROM pg_proc p JOIN schemas n ON n.oid = pronamespace WHERE prosecdef
), definer_uses AS (
    SELECT proname, classid, coalesce(t.tgrelid, a.adrelid, k.conrelid, p.polrelid) AS relation, k.contypid
    FROM definers f JOIN pg_depend d ON refclassid = 'pg_proc'::regclass AND refobjid = f.oid
    LEFT JOIN pg_trigger t ON classid = 'pg_trigger'::regclass AND t.oid = objid
    LEFT JOIN pg_attrdef a ON classid = 'pg_attrdef'::regclass AND a.oid = objid
    LEFT JOIN pg_constraint k ON classid = 'pg_constraint'::regclass AND k.oid = objid
    LEFT JOIN pg_policy p ON classid = 'pg_policy'::regclass AND p.oid = objid
)
SELECT json_build_object(
    'database', current_database(),
    'relations', ARRAY(SELECT json_build_object(
        'oid', c.oid::bigint, 'schema', nspname, 'name', relname, 'kind', relkind, 'partition_of', root::bigint,
        'is_visible', pg_table_is_visible(c.oid),
        'is_owned', pg_has_role(relowner, 'USAGE'),
        'has_children', relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
        'has_rules', relkind <> 'v' AND EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid),
        'has_own_security', c.oid <> ALL ($2::oid[]) AND (relrowsecurity OR EXISTS (
            SELECT FROM pg_options_to_table(reloptions)
            WHERE CASE option_name WHEN 'security_invoker' THEN option_value::boolean END)),
        'forces_row_security', relforcerowsecurity,
        'is_public', 0 = ANY (grantees),
        'grantees', ARRAY(
            SELECT rolname FROM pg_roles r WHERE rolname <> ALL ($1::text[]) AND r.oid <> relowner AND (
                r.oid = ANY (grantees) OR relkind IN ('r', 'p') AND rolname IN ('pg_read_all_data', 'pg_write_all_data')
                AND EXISTS (SELECT FROM pg_auth_members WHERE roleid = r.oid)) ORDER BY 1),
        'public_policies', ARRAY(
            SELECT polname FROM pg_policy WHERE polrelid = c.oid AND polpermissive AND 0 = ANY (polroles)
            AND polname NOT IN ('ppce_all', 'ppce_one', 'ppce_few', 'ppce_many', 'ppce_others') ORDER BY 1),
        'columns', ARRAY(
            SELECT json_build_object(
                'name', attname, 'base_type', coalesce(base.typname, t.typname),
                'sql_type', format_type(coalesce(base.oid, t.oid), -1), 'is_required', attnotnull,
                'is_generated', attgenerated <> '', 'has_default', atthasdef OR attidentity <> '')
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_type base ON base.oid = t.typbasetype
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND root IS NULL ORDER BY attnum),
        'primary_key', coalesce((
            SELECT array_agg(attname ORDER BY array_position(conkey, attnum))
            FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
            WHERE conrelid = c.oid AND contype = 'p'), '{}'),
        'unique_keys', ARRAY(
            SELECT to_json(ARRAY(
                SELECT attname FROM pg_attribute
                WHERE attrelid = c.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) ORDER BY attnum))
            FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion) ORDER BY indexrelid),
        'foreign_keys', ARRAY(
            SELECT json_build_object(
                'columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)
                                 ORDER BY array_position(conkey, attnum)),
                'target', confrelid::bigint,
                'target_columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY (confkey)
                                        ORDER BY array_position(confkey, attnum)),
                'is_validated', convalidated,
                'cascades', confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
            FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f' AND conparentid = 0 ORDER BY conname),
        'sequences', ARRAY(
            SELECT s.oid::bigint FROM pg_class s WHERE s.relkind = 'S' AND s.oid = ANY (ARRAY(
                SELECT refobjid FROM pg_attrdef a JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = a.oid
                WHERE adrelid = c.oid AND refclassid = 'pg_class'::regclass
                UNION SELECT objid FROM pg_depend
                WHERE refclassid = 'pg_class'::regclass AND refobjid = c.oid AND classid = 'pg_class'::regclass))
            ORDER BY s.relname),
        -- pg_depend leaves out built-in objects, so these come from the view's stored tree.
        'reads', ARRAY(
            SELECT DISTINCT found[1]::bigint FROM regexp_matches(tree, ':relid ([1-9]\d*)', 'g') AS found
            WHERE found[1]::oid <> c.oid),
        'calls', ARRAY(
            SELECT DISTINCT proname FROM regexp_matches(tree, ':(?:funcid|aggfnoid|winfnoid) (\d+)', 'g') AS found
            JOIN pg_proc ON pg_proc.oid = found[1]::oid),
        'definers', ARRAY(
            SELECT DISTINCT proname FROM definer_uses WHERE c.oid IN (relation, pg_partition_root(relation)::oid)))
        FROM relations c
        LEFT JOIN LATERAL (SELECT ev_action::text FROM pg_rewrite WHERE ev_class = c.oid AND ev_type = '1') AS definition (tree) ON true,
        LATERAL (SELECT ARRAY(
            SELECT grantee FROM aclexplode(relacl)
            UNION SELECT grantee FROM pg_attribute, aclexplode(attacl) WHERE attrelid = c.oid)) AS grants (grantees)
        ORDER BY nspname, relname),
    'functions', ARRAY(SELECT json_build_object(
        'schema', nspname, 'name', proname, 'is_immutable', provolatile = 'i', 'is_definer', prosecdef,
        'is_packaged', p.oid < 16384 OR EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e'),
        'takes_one_argument', 1 BETWEEN pronargs - pronargdefaults AND pronargs)
        FROM pg_proc p JOIN schemas n ON n.oid = pronamespace
        WHERE 'internal'::regtype::oid <> ALL (proargtypes::oid[]) AND prorettype <> 'trigger'::regtype),
    'implicit_definers', ARRAY(
        SELECT DISTINCT proname FROM definer_uses WHERE contypid <> 0
        OR classid IN ('pg_operator'::regclass, 'pg_cast'::regclass, 'pg_type'::regclass, 'pg_amproc'::regclass)),
    'has_deferred_triggers', EXISTS (SELECT FROM pg_trigger WHERE tgdeferrable AND NOT tgisinternal)
)::text
