//! Keeps only the schema changes of a query. The server reports all of it, and the rest may quote any table's values.

use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

const VERBS: [&str; 9] = ["create", "alter", "drop", "grant", "revoke", "comment", "refresh", "security", "import"];

/// `None` if nothing is left, or if `must_be_whole` and the text cannot be read to its end.
pub fn schema_changes_in(query: String, must_be_whole: bool) -> Option<String> {
    let mut tokens = Vec::new();
    let read =
        Tokenizer::new(&PostgreSqlDialect {}, &query).with_unescape(false).tokenize_with_location_into_buf(&mut tokens);
    let tokens: Vec<_> = tokens.into_iter().map(|token| token.token).collect();
    let first = |statement: &[Token]| {
        statement.iter().find(|token| !matches!(token, Token::Whitespace(_) | Token::SemiColon)).cloned()
    };
    let statements: Vec<_> =
        tokens.split_inclusive(|token| *token == Token::SemiColon).filter(|own| first(own).is_some()).collect();
    let changes_schema = |statement: &&[Token]| matches!(first(statement), Some(Token::Word(word)) if VERBS.contains(&&*word.value.to_lowercase()));
    if statements.len() <= 1 || read.is_ok() && statements.iter().all(changes_schema) {
        return (read.is_ok() || !tokens.contains(&Token::SemiColon)).then_some(query);
    }
    let kept: String = statements.into_iter().filter(changes_schema).flatten().map(Token::to_string).collect();
    Some(kept.trim().to_owned()).filter(|kept| !kept.is_empty() && (read.is_ok() || !must_be_whole))
}

#[test]
fn other_statements_are_left_out() {
    let kept = |query: &str| schema_changes_in(query.into(), false);
    let alter = r#"ALTER table "a;" alter b type text using b || 'it''s;' || $x$;$x$;"#;
    assert_eq!(kept(&format!("insert into s values ('x;'); {alter} update s set v = 'cut sho")).unwrap(), alter);
    assert_eq!(kept("select 1 into t;").unwrap(), "select 1 into t;");
    assert_eq!(kept("insert into s values (1); do $$ begin end $$"), None);
}
