//! Parses one statement, and says what kind it is. Only a confined process may call this.

use pg_query::protobuf::{
    self, DiscardMode, TransactionStmtKind as Transaction, VariableSetKind, a_const,
};
use pg_query::{NodeEnum, ParserOptions};
use rows::{AllowList, Kind, Statement};

use crate::names;

/// What `SET SESSION CHARACTERISTICS` can change.
const CHARACTERISTICS: [&str; 3] = [
    "default_transaction_isolation",
    "default_transaction_read_only",
    "default_transaction_deferrable",
];

/// Call this before a process is confined. The parser then finds out how large the stack is, which it can
/// only do by reading a file. Without that it allows very little nesting.
pub fn prepare() {
    let _ = describe("SELECT");
}

/// Returns the parser's message if the text is not valid SQL.
pub fn describe(sql: &str) -> Result<Statement, String> {
    let tree = pg_query::parse(sql, ParserOptions::DEFAULT).map_err(|error| match error {
        pg_query::Error::Parse(message) => message,
        other => other.to_string(),
    })?;
    let mut statement = Statement::default();
    let kind = match &tree.protobuf.stmts[..] {
        [] => Ok(Kind::Empty),
        [one] => match one.stmt.as_ref().and_then(|node| node.node.as_ref()) {
            Some(node) => {
                let json = serde_json::to_value(node).map_err(|error| error.to_string())?;
                names::collect(&json, &mut statement);
                kind(node, &json, &mut statement)
            }
            None => Ok(Kind::Empty),
        },
        _ => Err("several statements that it cannot tell apart".to_owned()),
    };
    match kind {
        Ok(kind) => statement.kind = kind,
        Err(construct) => statement.forbidden = Some(construct),
    }
    Ok(statement)
}

/// Fails with the name of a construct that is not allowed.
fn kind(
    node: &NodeEnum,
    json: &serde_json::Value,
    statement: &mut Statement,
) -> Result<Kind, String> {
    let forbid = |construct: &str| Err(construct.to_owned());
    Ok(match node {
        NodeEnum::SelectStmt(_)
        | NodeEnum::InsertStmt(_)
        | NodeEnum::UpdateStmt(_)
        | NodeEnum::DeleteStmt(_)
        | NodeEnum::MergeStmt(_) => Kind::Query,
        NodeEnum::CopyStmt(copy) if copy.is_from => {
            return forbid(
                "COPY FROM, which PostgreSQL cannot run under row-level security; use INSERT",
            );
        }
        NodeEnum::CopyStmt(copy) if copy.is_program || !copy.filename.is_empty() => {
            return forbid("COPY to a file or a program");
        }
        NodeEnum::CopyStmt(copy) => {
            // A file's name is a literal, and a shape has it empty.
            statement.depends_on_literals = true;
            statement.reads_statistics |=
                copy.relation.as_ref().is_some_and(|it| it.relname == "pg_class");
            Kind::CopyTo
        }
        NodeEnum::TransactionStmt(transaction) => match transaction.kind() {
            Transaction::TransStmtBegin | Transaction::TransStmtStart => Kind::Begin,
            Transaction::TransStmtCommit => Kind::Commit,
            Transaction::TransStmtRollback => Kind::Rollback,
            Transaction::TransStmtSavepoint | Transaction::TransStmtRelease => Kind::Savepoint,
            Transaction::TransStmtRollbackTo => Kind::RollbackToSavepoint,
            _ => return forbid("two-phase commits"),
        },
        NodeEnum::VariableSetStmt(set) => setting(set, statement),
        NodeEnum::ConstraintsSetStmt(_) => Kind::SetConstraints,
        NodeEnum::DiscardStmt(discard) if discard.target() == DiscardMode::DiscardAll => {
            Kind::DiscardAll
        }
        NodeEnum::DiscardStmt(_) | NodeEnum::VariableShowStmt(_) | NodeEnum::UnlistenStmt(_) => {
            Kind::Inert
        }
        NodeEnum::DeclareCursorStmt(_) => Kind::DeclareCursor,
        NodeEnum::FetchStmt(fetch) => Kind::Fetch(fetch.portalname.clone()),
        NodeEnum::ClosePortalStmt(_) => Kind::CloseCursor,
        NodeEnum::PrepareStmt(prepare) => Kind::Prepare(prepare.name.clone()),
        NodeEnum::ExecuteStmt(execute) => Kind::Execute(execute.name.clone()),
        NodeEnum::DeallocateStmt(it) => Kind::Deallocate((!it.isall).then(|| it.name.clone())),
        _ => {
            return Err(in_words(
                json.as_object().and_then(|node| node.keys().next()).map_or("", |name| name),
            ));
        }
    })
}

fn setting(set: &protobuf::VariableSetStmt, statement: &mut Statement) -> Kind {
    let name = set.name.to_lowercase();
    let is_reset = matches!(set.kind(), VariableSetKind::VarReset | VariableSetKind::VarSetDefault);
    match &*name {
        _ if set.kind() == VariableSetKind::VarResetAll => return Kind::ResetAll,
        "role" | "session_authorization" if is_reset => return Kind::ResetRole,
        "transaction" => {}
        "session characteristics" => {
            statement.settings.extend(CHARACTERISTICS.map(|name| (name.to_owned(), None)))
        }
        _ if AllowList::needs_value(&name) => {
            // A reset returns to the value that ppce has connected with.
            if !is_reset {
                statement.depends_on_literals = true;
                statement.settings.push((name, only_text(&set.args)));
            }
        }
        _ => statement.settings.push((name, None)),
    }
    if is_reset && !set.is_local { Kind::Reset } else { Kind::Set }
}

fn only_text(arguments: &[protobuf::Node]) -> Option<String> {
    let [protobuf::Node { node: Some(NodeEnum::AConst(constant)) }] = arguments else {
        return None;
    };
    let Some(a_const::Val::Sval(text)) = &constant.val else { return None };
    Some(text.sval.clone())
}

/// Turns the name of a node, such as `AlterRoleSetStmt`, into `ALTER ROLE SET statements`.
fn in_words(node: &str) -> String {
    let mut words = String::new();
    for letter in node.trim_end_matches("Stmt").chars() {
        words.extend((letter.is_uppercase() && !words.is_empty()).then_some(' '));
        words.push(letter.to_ascii_uppercase());
    }
    words + " statements"
}
