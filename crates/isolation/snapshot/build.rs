//! Builds the shared libraries of the hooks, which ship in the binary.

use std::env;
use std::path::Path;

const SOURCES: &str = "src/hooks";
const NODE_ADDON: &[&str] = &["openssl.c"];
const NATIVE_HOOK: &[&str] = &[
    "native/gate.c",
    "native/java.c",
    "native/libraries.c",
    "native/php.c",
    "native/r.c",
    "native/ruby.c",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for (library, sources, visibility) in
        [("openssl.node", NODE_ADDON, "default"), ("hook.so", NATIVE_HOOK, "hidden")]
    {
        let mut compiler = cc::Build::new().debug(false).try_get_compiler()?.to_command();
        compiler.args(["-shared", "-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-s"]);
        compiler.arg(format!("-fvisibility={visibility}"));
        compiler.args(sources.iter().map(|source| Path::new(SOURCES).join(source)));
        if !compiler
            .arg("-o")
            .arg(Path::new(&env::var("OUT_DIR")?).join(library))
            .status()?
            .success()
        {
            return Err(format!("{library} failed to build").into());
        }
    }
    println!("cargo::rerun-if-changed={SOURCES}");
    Ok(())
}
