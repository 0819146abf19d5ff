//! Which person a path names.

use ppce_policy::{About, AmbiguousPath};

fn person(pattern: &str, path: &str) -> Result<Option<String>, AmbiguousPath> {
    let segments: Vec<&str> = pattern.split('/').skip(1).collect();
    let at = segments.iter().position(|segment| *segment == "{person}").unwrap();
    About::new(&segments[..at], &segments[at + 1..]).person(path)
}

#[test]
fn each_plain_spelling_names_the_person() {
    for path in ["/players/bob", "/players/bob/", "/PLAYERS/b%6Fb/x%2Fy//z;1", "/%70layers/bob"] {
        assert_eq!(person("/players/{person}", path), Ok(Some("bob".into())), "{path}");
    }
    assert_eq!(person("/{person}", "/Bj%C3%B8rn%20100%25"), Ok(Some("Bjørn 100%".into())));
    assert_eq!(person("/p/{person}/chart", "/p/bob/Chart.json"), Ok(Some("bob".into())));
}

#[test]
fn other_paths_name_nobody() {
    for path in ["/", "/players", "/players/", "/playersx/bob", "/static//a%2Fb;c"] {
        assert_eq!(person("/players/{person}", path), Ok(None), "{path}");
    }
    assert_eq!(person("/p/{person}/chart", "/p/bob/photo"), Ok(None));
}

#[test]
fn a_path_that_apps_read_differently_is_refused() {
    for path in [
        "//players/bob",
        "//x/players/bob",
        "/\\x/players/bob",
        "/players//bob",
        "/players%2Fbob",
        "/players/ann%2F..%2Fbob",
        "/players/ann/..;/bob",
        "/players;x/bob",
        "/players/bob;ann",
        "/players\\bob",
        "/%2570layers/bob",
        "/players/b%256Fb",
        "/players/bob%00",
        "/players/;bob",
        "/x%2F..%2Fplayers/bob",
        "/players/%20bob",
        "/%2525252525",
    ] {
        assert_eq!(person("/players/{person}", path), Err(AmbiguousPath), "{path}");
    }
}

#[test]
fn a_segment_after_the_name_must_be_plain_too() {
    assert_eq!(person("/of/{person}/chart", "/of/bob/chart"), Ok(Some("bob".into())));
    assert_eq!(person("/of/{person}/chart", "/of/bob/chart;x"), Err(AmbiguousPath));
}

#[test]
fn a_star_stands_for_any_one_plain_segment() {
    let pattern = "/teams/*/players/{person}/*/chart";
    assert_eq!(person(pattern, "/teams/a/players/bob/2027/chart"), Ok(Some("bob".into())));
    for path in
        ["/teams/a/coaches/bob/2027/chart", "/teams/players/bob", "/teams/a/players/bob/2027/photo"]
    {
        assert_eq!(person(pattern, path), Ok(None), "{path}");
    }
    for path in [
        "/teams/a%2Fb/players/bob/1/chart",
        "/teams//players/bob/1/chart",
        "/teams/a;b/players/bob/1/chart",
    ] {
        assert_eq!(person(pattern, path), Err(AmbiguousPath), "{path}");
    }
}
