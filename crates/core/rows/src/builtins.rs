//! The built-in functions, catalogs and settings that an instance may use.
//!
//! A database's owner cannot revoke PostgreSQL's built-in objects, so these lists stand in for grants.
//! Nothing here may run SQL from a string, show another session or a table's size, or leave state
//! that another session can see.

/// The functions that are allowed although they are not immutable. An immutable built-in function
/// depends on its arguments alone, and needs no entry. Some of these come with common extensions.
const FUNCTIONS: &str = "
    age clock_timestamp date date_add date_part date_subtract date_trunc extract generate_series
    make_timestamptz now overlaps statement_timestamp time timeofday timestamp timestamptz timetz timezone
    to_char to_date to_number to_timestamp transaction_timestamp

    array_sample array_shuffle array_to_string concat concat_ws convert convert_from convert_to enum_first
    enum_last enum_range format length money numeric quote_literal quote_nullable xml xml_is_well_formed

    array_to_json json_agg json_agg_strict json_build_array json_build_object json_object_agg
    json_object_agg_strict json_object_agg_unique json_object_agg_unique_strict json_populate_record
    json_populate_recordset json_to_record json_to_recordset json_to_tsvector jsonb_agg jsonb_agg_strict
    jsonb_build_array jsonb_build_object jsonb_path_exists_tz jsonb_path_match_tz jsonb_path_query_array_tz
    jsonb_path_query_first_tz jsonb_path_query_tz jsonb_populate_record jsonb_populate_record_valid
    jsonb_populate_recordset jsonb_to_record jsonb_to_recordset jsonb_to_tsvector row_to_json to_json to_jsonb

    get_current_ts_config phraseto_tsquery plainto_tsquery to_tsquery to_tsvector ts_debug ts_headline ts_parse
    ts_token_type websearch_to_tsquery

    currval gen_random_uuid lastval nextval random random_normal uuidv4 uuidv7

    current_database current_schema current_schemas current_setting current_user getdatabaseencoding
    pg_advisory_unlock_all pg_backend_pid pg_client_encoding pg_is_in_recovery pg_my_temp_schema pg_sleep
    pg_sleep_for pg_sleep_until session_user set_config version

    _pg_index_position aclexplode col_description format_type has_any_column_privilege has_column_privilege
    has_database_privilege has_function_privilege has_schema_privilege has_sequence_privilege
    has_table_privilege has_type_privilege obj_description oidvectortypes pg_basetype pg_char_to_encoding
    pg_collation_for pg_collation_is_visible pg_column_is_updatable pg_column_size pg_encoding_to_char
    pg_function_is_visible pg_get_constraintdef pg_get_expr pg_get_function_arguments
    pg_get_function_identity_arguments pg_get_function_result pg_get_functiondef pg_get_indexdef pg_get_keywords
    pg_get_partition_constraintdef pg_get_partkeydef pg_get_ruledef pg_get_serial_sequence
    pg_get_statisticsobjdef_columns pg_get_triggerdef pg_get_userbyid pg_get_viewdef pg_has_role
    pg_index_column_has_property pg_index_has_property pg_indexam_has_property pg_input_is_valid
    pg_is_other_temp_schema pg_opclass_is_visible pg_operator_is_visible pg_options_to_table
    pg_partition_ancestors pg_partition_tree pg_relation_is_publishable pg_table_is_visible pg_timezone_names
    pg_type_is_visible pg_typeof regclass shobj_description to_regclass to_regnamespace to_regproc to_regtype

    gen_random_bytes gen_salt pgp_pub_encrypt pgp_sym_encrypt pgp_sym_encrypt_bytea show_limit unaccent
    uuid_generate_v1 uuid_generate_v1mc uuid_generate_v4";

/// The catalogs that describe the schema, which drivers and ORMs read. All of `information_schema` is
/// of that kind too.
const CATALOGS: &str = "
    pg_aggregate pg_am pg_attrdef pg_attribute pg_cast pg_class pg_collation pg_constraint pg_database pg_depend
    pg_description pg_enum pg_extension pg_foreign_server pg_foreign_table pg_index pg_indexes pg_inherits
    pg_language pg_matviews pg_namespace pg_opclass pg_operator pg_opfamily pg_partitioned_table pg_policy
    pg_proc pg_publication pg_publication_namespace pg_publication_rel pg_range pg_rewrite pg_roles pg_sequence
    pg_settings pg_shdescription pg_statistic_ext pg_tables pg_tablespace pg_timezone_abbrevs pg_timezone_names
    pg_trigger pg_ts_config pg_type pg_user pg_views";

const SETTINGS: &str = "
    application_name array_nulls bytea_output client_min_messages datestyle default_text_search_config
    default_transaction_deferrable default_transaction_isolation default_transaction_read_only
    escape_string_warning extra_float_digits idle_in_transaction_session_timeout intervalstyle jit lc_monetary
    lc_numeric lc_time lock_timeout plan_cache_mode random_page_cost search_path statement_timeout
    synchronous_commit timezone transaction_deferrable transaction_isolation transaction_read_only
    transaction_timeout transform_null_equals work_mem xmlbinary xmloption";

/// The settings that decide where a string literal ends, each with the values that ppce's parser assumes.
const FIXED_SETTINGS: [(&str, &[&str]); 2] = [
    ("client_encoding", &["utf8", "utf-8", "'utf-8'", "unicode"]),
    ("standard_conforming_strings", &["on", "true"]),
];

pub(crate) fn is_listed_function(name: &str) -> bool {
    FUNCTIONS.split_ascii_whitespace().any(|listed| listed == name)
}

pub(crate) fn catalogs() -> impl Iterator<Item = &'static str> {
    CATALOGS.split_ascii_whitespace()
}

pub(crate) fn fixed_values(setting: &str) -> Option<&'static [&'static str]> {
    FIXED_SETTINGS.iter().find(|(name, _)| *name == setting).map(|(_, values)| *values)
}

/// A name with a dot belongs to the app or to an extension, unless it is one of ppce's own.
pub(crate) fn is_free_setting(name: &str) -> bool {
    let is_custom = name.contains('.') && !name.starts_with("ppce.");
    is_custom || SETTINGS.split_ascii_whitespace().any(|listed| listed == name)
}
