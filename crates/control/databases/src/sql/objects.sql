-- Lists all that protects the relations in $2 from the roles in $1, each with a hash of its definition.
WITH ours AS (SELECT * FROM pg_roles WHERE rolname = ANY ($1::text[]))
SELECT subject, hash FROM (
    SELECT format('row-level security on %s', oid::regclass), concat(relrowsecurity, relforcerowsecurity)
    FROM pg_class WHERE oid = ANY ($2::oid[]) AND relkind IN ('r', 'p')
    UNION ALL
    SELECT format('security_invoker on %s', oid::regclass), option_value
    FROM pg_class, pg_options_to_table(reloptions) WHERE oid = ANY ($2) AND option_name = 'security_invoker'
    UNION ALL
    SELECT format('the policy %I on %s', polname, polrelid::regclass),
        concat(polcmd, polpermissive, ARRAY(SELECT each::regrole::text FROM unnest(polroles) AS each ORDER BY 1),
               pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
    FROM pg_policy WHERE polrelid = ANY ($2) AND polpermissive AND polroles && (ARRAY(SELECT oid FROM ours) || 0::oid)
    UNION ALL
    SELECT format('the grants on %s', relation::regclass), string_agg(item, ',' ORDER BY item)
    FROM (SELECT oid, '', relacl FROM pg_class UNION ALL SELECT attrelid, attname, attacl FROM pg_attribute
          WHERE attacl IS NOT NULL) AS lists (relation, part, list),
        aclexplode(list), concat(part, grantee::regrole, privilege_type, is_grantable) AS item
    WHERE grantee IN (SELECT oid FROM ours) GROUP BY relation
    UNION ALL
    SELECT format('the grants on the schema %I', nspname), string_agg(item, ',' ORDER BY item)
    FROM pg_namespace, aclexplode(nspacl), concat(grantee::regrole, privilege_type) AS item
    WHERE nspname = 'ppce_rls' AND (grantee = 0 OR grantee IN (SELECT oid FROM ours)) GROUP BY nspname
    UNION ALL
    -- A new partition gets a copy of its table's trigger, which is no drift.
    SELECT format('the trigger %I on %s', tgname, tgrelid::regclass), concat(tgenabled, pg_get_triggerdef(oid))
    FROM pg_trigger WHERE tgname IN ('zz_ppce', 'ppce_read_only') AND (tgparentid = 0 OR tgenabled <> 'A')
    AND tgfoid IN (SELECT oid FROM pg_proc WHERE pronamespace = 'ppce_rls'::regnamespace)
    UNION ALL
    SELECT format('the function %s.%s', nspname, proname), string_agg(pg_get_functiondef(p.oid), '' ORDER BY p.oid)
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname IN ('ppce_rls', 'ppce_commit')
    GROUP BY nspname, proname
    UNION ALL
    SELECT format('the view %s', oid::regclass), pg_get_viewdef(oid)
    FROM pg_class WHERE relnamespace = 'ppce_rls'::regnamespace AND relkind = 'v'
    UNION ALL
    SELECT format('the role %s', rolname),
        concat(rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls,
               ARRAY(SELECT DISTINCT roleid::regrole::text FROM pg_auth_members WHERE member = ours.oid ORDER BY 1),
               ARRAY(SELECT setconfig::text FROM pg_db_role_setting WHERE setrole = ours.oid ORDER BY 1))
    FROM ours
) AS objects (subject, definition),
LATERAL (SELECT left(encode(sha256(convert_to(definition, 'UTF8')), 'hex'), 32)) AS hashed (hash)
