"""The trusted core stays small and apart, and imports run one way. docs/architecture.md says why."""

import graphlib
import json
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from harness import ROOT

# Libraries whose name, or a word of it, says that they speak a network protocol.
PROTOCOLS = re.compile(r"\b(http\w*|hyper|h2|axum|ureq|\w*tls|openssl|domain|\w*dns|etcd|tonic|smoltcp)\b")
CRATES = sorted(path.parent for path in [*ROOT.glob("crates/**/Cargo.toml"), ROOT / "Cargo.toml"])


@cache
def packages():
    """Each package by its id, with the ids of the packages that it is linked with."""
    command = ["cargo", "metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"]
    metadata = json.loads(subprocess.check_output(command, cwd=ROOT))
    found = {package["id"]: package for package in metadata["packages"]}
    for node in metadata["resolve"]["nodes"]:
        linked = [dep for dep in node["deps"] if any(kind["kind"] is None for kind in dep["dep_kinds"])]
        found[node["id"]]["linked"] = [dep["pkg"] for dep in linked]
    return found


def package_at(directory):
    return next(p for p in packages().values() if Path(p["manifest_path"]).parent == directory)


def closure(package):
    found, waiting = {}, list(package["linked"])
    while waiting:
        if (key := waiting.pop()) not in found:
            found[key] = packages()[key]
            waiting += found[key]["linked"]
    return found.values()


def group(package):
    """The directory of `crates` that has the package, or None for a library."""
    return None if package["source"] else Path(package["manifest_path"]).parent.parent.name


def source(file):
    """A file without its unit tests."""
    return re.split(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{", file.read_text(), flags=re.M)[0]


@pytest.mark.parametrize("crate", sorted(ROOT.glob("crates/core/*")), ids=lambda path: path.name)
def test_the_core_depends_on_no_other_part_and_on_no_network_protocol(crate):
    linked = closure(package_at(crate))
    assert {group(package) for package in linked} <= {"core", "support", None}
    assert not [package["name"] for package in linked if PROTOCOLS.search(package["name"])]
    assert "#![forbid(unsafe_code)]" in (crate / "src/lib.rs").read_text()


def test_the_pattern_finds_the_protocol_libraries_that_ppce_uses():
    names = {package["name"] for package in closure(package_at(ROOT)) if PROTOCOLS.search(package["name"])}
    assert {"hyper", "http", "h2", "rustls", "tokio-postgres-rustls", "domain"} <= names


def test_the_code_that_decides_access_stays_small():
    files = {
        file for name in ["policy", "monitor", "rows"] for file in ROOT.glob(f"crates/core/{name}/src/**/*.*")
    }
    for_rows = {file for file in files if "rows" in str(file.relative_to(ROOT))}
    for part, limit in [(files - for_rows, 5250), (for_rows, 3500)]:
        assert 1000 < sum(source(file).count("\n") for file in part) < limit


@pytest.mark.parametrize(
    ("crate", "forbidden"),
    [
        ("net/proxy", {"ppce-store", "ppce-admin"}),
        ("net/web", {"ppce-store", "ppce-admin", "ppce-monitor"}),
        ("control/portal", {"ppce-store", "ppce-monitor"}),
    ],
)
def test_the_proxy_and_the_portal_cannot_name_the_store(crate, forbidden):
    direct = {packages()[key]["name"] for key in package_at(ROOT / "crates" / crate)["linked"]}
    assert not direct & forbidden


def test_unsafe_code_is_only_in_the_isolation_crates_and_the_guest_library():
    files = [*ROOT.glob("crates/**/*.rs"), *ROOT.glob("src/**/*.rs")]
    allowing = [file for file in files if re.search(r"(allow|expect)\(unsafe_code", file.read_text())]
    assert {file.relative_to(ROOT).parts[1] for file in allowing} <= {"isolation", "guest"} and allowing


def test_log_level_knows_each_crate_that_logs():
    logs = re.compile(r"tracing::(error|warn|info|debug)!")
    logging = [
        crate.name
        for crate in CRATES
        if crate != ROOT and any(logs.search(source(file)) for file in crate.glob("src/**/*.rs"))
    ]
    listed = re.search(
        r"const COMPONENTS.*?= \[(.*?)\]", source(ROOT / "crates/support/telemetry/src/log.rs"), re.S
    )
    assert re.findall(r'"(.+?)"', listed[1]) == sorted(logging)


def expand(tree):
    """Turns `a::{b, c as d}` into the paths that it imports, each with the name that it gets."""
    while match := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = [match[1] + item.strip() for item in match[2].split(",") if item.strip()]
        tree = tree[: match.start()] + ",".join(items) + tree[match.end() :]
    for item in tree.split(","):
        path, _, alias = item.strip().removesuffix("::self").partition(" as ")
        yield tuple(path.split("::")), alias or path.split("::")[-1]


def imports(files):
    """Takes the text of each module of a crate, and gives the modules whose items each one uses."""
    names, used = {}, {}
    for module, text in files.items():
        text = re.sub(r'//.*|"(?:[^"\\]|\\[\s\S])*"|\'"\'', "", text)
        names[module], used[module] = {}, []
        for visibility, tree in re.findall(r"(pub\S* )?\buse ([^;]+);", text):
            for path, name in expand(tree):
                names[module][name] = path
                # A re-export only passes a name on. Whoever uses the name depends on its definition.
                used[module] += [] if visibility else [path]
        inline = re.findall(r"(?<![\w:$])\w+(?:::\w+)+", re.sub(r"\buse [^;]+;", "", text))
        used[module] += [tuple(path.split("::")) for path in inline]

    def resolve(module, path):
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in files:
            return None
        for index, name in enumerate(path):
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in files:
                module = (*module, name)
            elif name in names[module]:
                return resolve(module, names[module][name] + path[index + 1 :])
            else:
                break
        return module

    return {module: {resolve(module, path) for path in used[module]} - {None, module} for module in files}


def cycle_in(files):
    try:
        graphlib.TopologicalSorter(imports(files)).prepare()
    except graphlib.CycleError as error:
        return ["::".join(("crate", *module)) for module in reversed(error.args[1])]
    return None


def test_a_cycle_is_found_through_a_re_export():
    files = {(): "mod a; mod b; pub use a::{A, B as C};", ("a",): "use super::b::X;", ("b",): "// crate::C"}
    assert not cycle_in(files) and cycle_in({**files, ("b",): "fn f(c: crate::C) {}"})


@pytest.mark.parametrize("crate", CRATES, ids=lambda path: path.name if path != ROOT else "ppce")
def test_the_files_of_a_crate_import_each_other_in_no_cycle(crate):
    files = {}
    for file in crate.glob("src/**/*.rs"):
        module = file.relative_to(crate / "src").with_suffix("").parts
        files[module[:-1] if module[-1] in ("lib", "main", "mod") else module] = source(file)
    assert () in files and not cycle_in(files)
