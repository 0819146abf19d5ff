-- Removes the policies, triggers, functions and grants of an earlier `ppce db apply`.
DO $teardown$
DECLARE
    ours oid[] := ARRAY(SELECT oid FROM pg_roles, ppce_rls.installation WHERE rolname = ANY (roles));
    command text;
BEGIN
    -- All the commands are written first, because a cascade drops objects that later ones name.
    FOREACH command IN ARRAY ARRAY(
        SELECT format('DROP POLICY %I ON %s', polname, polrelid::regclass) FROM pg_policy
        WHERE polname IN ('ppce_all', 'ppce_one', 'ppce_few', 'ppce_many', 'ppce_others')
        AND (polroles && ours OR polrelid IN (SELECT unnest(secured::oid[]) FROM ppce_rls.installation))
        UNION ALL
        SELECT format('DROP FUNCTION IF EXISTS %s CASCADE', oid::regprocedure) FROM pg_proc
        WHERE pronamespace = 'ppce_rls'::regnamespace
        UNION ALL
        SELECT format('DROP VIEW IF EXISTS %s CASCADE', oid::regclass) FROM pg_class
        WHERE relnamespace = 'ppce_rls'::regnamespace AND relkind = 'v'
        UNION ALL
        SELECT format('REVOKE ALL ON %s FROM %s', relation::regclass, grantee::regrole)
        FROM (SELECT oid, relacl FROM pg_class WHERE relnamespace <> 'ppce_rls'::regnamespace OR relkind <> 'v'
              UNION SELECT attrelid, attacl FROM pg_attribute WHERE attacl IS NOT NULL) AS lists (relation, list),
            aclexplode(list)
        WHERE grantee = ANY (ours) GROUP BY relation, grantee
        UNION ALL
        SELECT DISTINCT format('REVOKE ALL ON SCHEMA %I FROM %s', nspname, grantee::regrole)
        FROM pg_namespace, aclexplode(nspacl) WHERE grantee = ANY (ours)
        UNION ALL
        SELECT DISTINCT format('REVOKE ALL ON DATABASE %I FROM %s', datname, grantee::regrole)
        FROM pg_database, aclexplode(datacl) WHERE datname = current_database() AND grantee = ANY (ours)
        UNION ALL
        SELECT format(CASE relkind WHEN 'v' THEN 'ALTER VIEW %s RESET (security_invoker)'
                      ELSE 'ALTER TABLE %s DISABLE ROW LEVEL SECURITY' END, oid::regclass)
        FROM pg_class, ppce_rls.installation WHERE oid = ANY (secured::oid[])
    ) LOOP
        EXECUTE command;
    END LOOP;
    DROP SCHEMA IF EXISTS ppce_commit CASCADE;
    UPDATE ppce_rls.installation SET secured = '{}', steps = '{}', objects = '{}';
END $teardown$;
