-- Returns a text that changes with the schema, and whether people wait to be linked. $1 has the declared
-- relations. Each change to a catalog's row gives it a new xmin, and objects of users have an oid from 16384 on.
SELECT concat_ws(' ', count(*), sum(version::text::bigint),
        (SELECT string_agg(concat(rolsuper, rolinherit, rolcreaterole, rolbypassrls, rolcanlogin), '' ORDER BY rolname)
         FROM pg_roles, ppce_rls.installation WHERE rolname = ANY (roles))),
    EXISTS (SELECT FROM ppce_rls.links WHERE user_id IS NULL AND closed IS NULL)
FROM (
    SELECT xmin FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't'
    UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0
    UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid = ANY ($1)
    UNION ALL SELECT xmin FROM pg_constraint WHERE oid >= 16384 AND contype IN ('f', 'c', 'p')
    UNION ALL SELECT xmin FROM pg_namespace WHERE oid >= 16384 AND nspname !~ '^pg_'
    UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_operator WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_cast WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT xmin FROM pg_policy
    UNION ALL SELECT xmin FROM pg_inherits
    UNION ALL SELECT xmin FROM pg_auth_members
    UNION ALL SELECT xmin FROM pg_db_role_setting
    UNION ALL SELECT xmin FROM ppce_rls.installation
) AS catalogs (version)
