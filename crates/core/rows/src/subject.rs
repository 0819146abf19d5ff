//! Finds the rows that are about one person, for an export or an erasure.

use postgres_protocol::escape::escape_identifier as quote;

use crate::schema::Schema;
use crate::table::{Private, Table};

/// One table's rows about the user whose id is the parameter `$1`.
pub struct RowsAbout<'a> {
    pub table: &'a Table,
    /// The table in SQL, with the alias `ppce_subject`.
    pub from: String,
    /// The condition for all rows that an erasure deletes.
    pub held: String,
    /// The condition for those that the person may be given. It leaves out private rows with others' data.
    pub own: String,
    /// The condition for those that are about nobody else.
    pub sole: String,
}

impl<'a> Schema<'a> {
    pub fn rows_about_person(&self) -> Vec<RowsAbout<'a>> {
        let mut all = Vec::new();
        for table in &self.tables {
            let private = |condition: &str| {
                format!(
                    "{} COLLATE \"C\" IN (SELECT key FROM ppce_rls.private_rows WHERE table_name = {} AND ({condition}))",
                    table.private_key("ppce_subject"),
                    table.private_name()
                )
            };
            let names = |test: &str| {
                format!(
                    "jsonb_path_exists(label, '$.people.*[*] ? (@ {test} $id)', jsonb_build_object('id', $1::bigint))"
                )
            };
            let keys = self.keys(table, &|name| format!("ppce_subject.{}", quote(name)), 1);
            let compare = |operator: &str| {
                format!(
                    "({keys}) COLLATE \"C\" {operator} ARRAY(SELECT key FROM ppce_rls.links WHERE user_id = $1)"
                )
            };
            let (held, own) = match table.rules.private {
                Some(Private::Labelled) => (
                    private(&format!("user_id = $1 OR {}", names("=="))),
                    private(&format!("user_id = $1 AND {} IS NOT TRUE", names("!="))),
                ),
                // A session is a credential, and no data.
                Some(Private::Unlabelled) => {
                    (private("user_id = $1"), "$1::bigint IS NULL".to_owned())
                }
                None if table.sources.is_empty() => continue,
                None => (compare("&&"), compare("&&")),
            };
            all.push(RowsAbout {
                table: table.rules,
                from: format!("{} AS ppce_subject", table.relation.sql_name()),
                sole: format!("{own} AND {}", compare("<@")),
                held,
                own,
            });
        }
        all
    }
}
