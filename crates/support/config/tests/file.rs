//! Tests of parsing and validating a configuration file.

use std::path::Path;
use std::time::Duration;

use ppce_config::{AppSpec, Config};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const APP: &str = "[apps.a]\ncommand = [\"x\"]\n";

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(Path::new("/srv/ppce.toml"), text.into()).map_err(|error| error.to_string())
}

#[test]
fn durations_and_sizes_are_read_as_people_write_them() {
    for (text, seconds) in [("90s", 90), ("5 min", 300), ("1h 30m", 5400), ("1.5 Hours", 5400)] {
        let config = parse(&format!("{APP}idle = {text:?}")).unwrap();
        assert_eq!(config.apps["a"].lifetimes.idle, Duration::from_secs(seconds));
    }
    for (text, bytes) in [("512M", 512 << 20), ("1.5 GiB", 3 << 29), ("100 MB", 100_000_000)] {
        let config = parse(&format!("{APP}memory = {text:?}")).unwrap();
        assert_eq!(config.apps["a"].workload.memory.value, bytes);
    }
}

#[test]
fn a_fault_names_its_line_and_a_remedy() {
    for (line, expected) in [
        ("sparse = 2", "did you mean \"spares\"?"),
        ("idle = 300", "a number and a unit"),
        ("spares\u{a0}= 1", "no-break space"),
        ("idle = 5m", "straight quotes"),
        ("memory = \"1,5 GiB\"", "\"1.5 GiB\""),
        ("per = \"users\"", "did you mean \"user\"?"),
        ("label = [\"secrett\"]", "did you mean \"secret\"?"),
        ("allow = [\"medic\"]", "\"role:medic\""),
        ("allow = \"anyone\"", "write a list"),
        ("home = \"yes\"", "true or false"),
        ("spares = -1", "whole number"),
        ("host = \"localhost\"", "the portal's host"),
        ("path = \"/a/../b\"", "such as \"/reports\""),
        ("user_header = \"Host\"", "X-Remote-User"),
        ("max_spares = 1\nspares = 2", "from 2 to 1000"),
        ("after_copy = [\"reseed\"]", "start it with /"),
        ("home = true\nper = \"class\"", "one user"),
    ] {
        let error = parse(&format!("{APP}{line}")).unwrap_err();
        assert!(error.starts_with("/srv/ppce.toml:3: "), "{error}");
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn two_apps_share_a_host_only_if_both_say_so() {
    let two = |share: bool| {
        let b = APP.replace(".a", ".b");
        parse(&format!(
            "{APP}host = \"h.org\"\nshare_origin = true\n{b}host = \"h.org\"\npath = \"/b\"\nshare_origin = {share}"
        ))
    };
    assert!(two(true).is_ok());
    assert!(two(false).unwrap_err().contains("share_origin"));
}

#[test]
fn a_registered_app_keeps_its_settings() {
    let pairs = ["unikernel=builtin:hello", "spares=2", "idle=90s", "warm=[\"/\"]"];
    let spec = AppSpec::from_pairs(&pairs.map(String::from)).unwrap();
    assert_eq!(AppSpec::from_json(spec.to_json()).unwrap(), spec);
    let mut config = parse(APP).unwrap();
    assert!(config.register("a", spec.clone()).is_err());
    config.register("b", spec).unwrap();
    assert_eq!(config.apps["b"].lifetimes.spares, 2);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_value_is_taken_or_refused_at_its_line(
        key in "idle|memory|host|path|per|user_header|dir", value in "[0-9.e ]{0,22}[a-zµé/. -]{0,4}",
    ) {
        if let Err(error) = parse(&format!("{APP}{key} = \"{value}\"")) {
            prop_assert!(error.contains(":3: ") && error.contains("help: "), "{}", error);
        }
    }
}

#[test]
fn the_version_of_a_policy_is_that_of_its_meaning() {
    let version = |text: &str| parse(text).unwrap().policy_version();
    let own =
        version(&format!("{APP}per = \"request\"\nallow = [\"anyone\"]\ntcp = \"127.0.0.1:1\""));
    let other = "listen = 9 # its own\r\napps.a = { tcp = \"[::1]:2\", allow = ['anyone'], per = 'request', command = ['x'] }";
    assert_eq!(version(other), own);
    assert_ne!(version(&other.replace("'x'", "'y'")), own);
    assert_ne!(version(&format!("levels = ['one']\n{other}")), own);
}
