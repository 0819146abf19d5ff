//! Lets the linker of a unikernel find `ppce-guest.ld`.

fn main() {
    println!("cargo::rustc-link-search={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed=ppce-guest.ld");
}
