//! The hooks that reseed a copy's random number generators. They are installed in each sandbox's
//! /etc.

pub(crate) const GATE: &str = "/dev/shm/.ppce-gate";

/// Each hook file, with its path under /etc.
pub const FILES: [(&str, &[u8]); 7] = [
    ("ppce/node/pools.cjs", include_bytes!("pools.cjs")),
    ("ppce/python/sitecustomize.py", include_bytes!("sitecustomize.py")),
    ("ppce/node/hook.cjs", include_bytes!("node.cjs")),
    ("ppce/node/openssl.node", include_bytes!(concat!(env!("OUT_DIR"), "/openssl.node"))),
    ("ppce/hook.so", include_bytes!(concat!(env!("OUT_DIR"), "/hook.so"))),
    ("ppce/hook.R", include_bytes!("hook.R")),
    ("ppce/hook.rb", include_bytes!("hook.rb")),
];

/// The environment variables that load the hooks. Each holds a list, and comes with ppce's entry and the separator.
pub const VARIABLES: [(&str, &str, &str); 5] = [
    ("PYTHONPATH", "/etc/ppce/python", ":"),
    ("NODE_OPTIONS", "--require /etc/ppce/node/hook.cjs", " "),
    ("RUBYOPT", "-r/etc/ppce/hook.rb", " "),
    ("JAVA_TOOL_OPTIONS", "-agentpath:/etc/ppce/hook.so", " "),
    ("LD_PRELOAD", "/etc/ppce/hook.so", ":"),
];
