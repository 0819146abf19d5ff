//! Builds the unikernels that ship in the binary.

use std::env;
use std::path::Path;
use std::process::Command;

const PROJECT: &str = "examples/unikernels";
const BUILT_IN: [&str; 6] =
    ["hello", "leaky", "clinic-training", "clinic-chart", "clinic-injuries", "clinic-squad"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out = env::var("OUT_DIR")?;
    let target = Path::new(&out).join("target");
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .current_dir(PROJECT)
        .args(["build", "--release", "--locked", "--target-dir"])
        .arg(&target);
    cargo.args(BUILT_IN.iter().flat_map(|name| ["--example", name]));
    // What was meant for the outer build would replace the flags that make a unikernel.
    for (name, _) in env::vars_os() {
        let outer = |name: &str| {
            name.contains("RUSTFLAGS")
                || ["RUSTC_WORKSPACE_WRAPPER", "CARGO_BUILD_TARGET", "CARGO_BUILD_BUILD_DIR"]
                    .contains(&name)
                || name.starts_with("CARGO_PROFILE_")
        };
        if name.to_str().is_some_and(outer) {
            cargo.env_remove(name);
        }
    }
    if !cargo.status()?.success() {
        return Err("the built-in unikernels failed to build".into());
    }
    for name in BUILT_IN {
        let image = target.join("x86_64-unknown-linux-gnu/release/examples").join(name);
        std::fs::copy(image, Path::new(&out).join(format!("{name}.spt")))?;
    }
    for path in [
        "hello.rs",
        "leaky.rs",
        "clinic",
        "Cargo.toml",
        "Cargo.lock",
        ".cargo",
        "../../crates/guest",
    ] {
        println!("cargo::rerun-if-changed={PROJECT}/{path}");
    }
    Ok(())
}
