"""Builds all of a crate's mutants into one program, which $PPCE_MUTANT chooses among. A build for each takes hours."""

import json
import os
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target/mutants"
TREE = WORK / "tree"
SWITCH = """
/// The chosen mutant. The first call from each function is noted in $PPCE_MUTANT_LOG.
fn mutant(function: usize) -> usize {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static SEEN: [AtomicBool; 4096] = [const { AtomicBool::new(false) }; 4096];
    static CHOSEN: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::env::var("PPCE_MUTANT").map_or(0, |it| it.parse().unwrap()));
    if !SEEN[function].swap(true, Relaxed) && let Ok(path) = std::env::var("PPCE_MUTANT_LOG") {
        let file = std::fs::File::options().append(true).open(path);
        let _ = file.and_then(|mut it| std::io::Write::write_all(&mut it, format!("{function} ").as_bytes()));
    }
    *CHOSEN
}
"""
ALLOW = "#![allow(warnings, unconditional_panic, arithmetic_overflow)]\n"


@dataclass(eq=False)
class Mutant:
    number: int
    name: str
    file: str
    # The whole file, with this change alone.
    text: str
    # Where its function's body is. None if it is in no function, or in one whose result has no name.
    body: tuple[int, int] | None
    # Its function, by number and by name.
    function: int
    place: str
    # Its line as it was, from the change on.
    rest: str
    is_viable: bool = True

    def matches(self, pattern):
        """A pattern leaves out the line's number, which other changes move. `…` stands for any text.

        After ` @ ` may come the source from the place of the change on, to tell like mutants apart.
        """
        title = re.sub(r"^crates/\w+/src/|:\d+:\d+", "", self.name)
        pattern, _, rest = pattern.partition(" @ ")
        return self.rest.startswith(rest) and re.fullmatch(
            ".*".join(map(re.escape, pattern.split("…"))), title
        )


def patched(text, diff):
    lines, result, done = text.splitlines(keepends=True), [], 0
    for line in diff.splitlines(keepends=True)[2:]:
        if hunk := re.match(r"@@ -(\d+)", line):
            result += lines[done : (done := int(hunk[1]) - 1)]
        else:
            result += [line[1:]] * (line[0] in " +")
            done += line[0] in " -"
    return "".join(result + lines[done:])


def body_of(text, function):
    lines = text.splitlines(keepends=True)
    start, end = (
        sum(map(len, lines[: it["line"] - 1])) + it["column"] - 1
        for it in [function["span"]["start"], function["span"]["end"]]
    )
    start, depth = re.compile(r"\bfn \w").search(text, start).start(), 0
    while depth or text[start] != "{":
        depth += (text[start] == "(") - (text[start] == ")")
        start += 1
    return None if "impl " in function["return_type"] else (start, end)


def find(crate):
    command = ["cargo", "mutants", "--list", "--json", "--package", f"ppce-{crate}"]
    mutants, functions = [], {}
    for number, it in enumerate(json.loads(subprocess.check_output(command, cwd=ROOT)), 1):
        file, function = it["file"], it["function"]
        text = (ROOT / file).read_text()
        body, place = function and body_of(text, function), f"{file} {function and function['function_name']}"
        index = functions.setdefault((file, body), len(functions))
        rest = text.splitlines()[it["span"]["start"]["line"] - 1][it["span"]["start"]["column"] - 1 :]
        mutants.append(Mutant(number, it["name"], file, patched(text, it["diff"]), body, index, place, rest))
    return mutants


def merged(text, mutants):
    """A file with a copy of each function's body for each mutant, and the bytes that each copy takes."""
    by_body, result, done, places = defaultdict(list), "", 0, {}
    for mutant in mutants:
        by_body[mutant.body].append(mutant)
    for (start, end), own in sorted(by_body.items()):
        assert done <= start, f"a function within another: {own[0].name}"
        chosen = " | ".join(str(it.number) for it in own)
        result += f"{text[done:start]}{{ match crate::mutant({own[0].function}) {{\n"
        result += f"it if !matches!(it, {chosen}) => {text[start:end]}\n"
        for mutant in own:
            first = len(result.encode())
            result += f"{mutant.number} => {mutant.text[start : end + len(mutant.text) - len(text)]}\n"
            places[mutant] = range(first, len(result.encode()))
        result, done = result + "_ => unreachable!() } }", end
    return result + text[done:], places


def build(changed, command):
    """Builds a copy of the checkout with some files `changed`. It gives the programs, and the errors."""
    names = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in [it for it in names.splitlines() if (ROOT / it).is_file()]:
        content, copy = changed[name].encode() if name in changed else (ROOT / name).read_bytes(), TREE / name
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    environment = os.environ | {"CARGO_TARGET_DIR": str(WORK / "build")}
    command = [*command, "--quiet", "--message-format=json"]
    done = subprocess.run(command, cwd=TREE, env=environment, stdout=subprocess.PIPE, check=False)
    lines = list(map(json.loads, done.stdout.splitlines()))
    errors = [it["message"] for it in lines if it.get("message", {}).get("level") == "error"]
    assert errors or done.returncode == 0
    return [it["executable"] for it in lines if it.get("executable")], errors


def build_one(mutant, command):
    programs, errors = build({mutant.file: mutant.text}, command)
    mutant.is_viable = not errors
    return programs


def build_all(crate, mutants, command):
    """Leaves out those that do not compile, and marks them."""
    root, memory = f"crates/{crate}/src/lib.rs", WORK / f"{crate}-unviable.json"
    for mutant in mutants:
        mutant.is_viable = not (memory.exists() and mutant.name in json.loads(memory.read_text()))
    while True:
        changed, places = {}, {}
        for file in {root, *(it.file for it in mutants)}:
            own = [it for it in mutants if it.file == file and it.body and it.is_viable]
            text, found = merged((ROOT / file).read_text(), own)
            shift = len(ALLOW) * (file == root)
            places[file] = {it: range(at.start + shift, at.stop + shift) for it, at in found.items()}
            changed[file] = ALLOW + text + SWITCH if file == root else text
        programs, errors = build(changed, command)
        if not errors:
            memory.write_text(json.dumps([it.name for it in mutants if not it.is_viable]))
            return programs
        spans = [outermost(span) for it in errors for span in it["spans"] if span["is_primary"]]
        wrong = {
            mutant
            for span in spans
            for mutant, place in places.get(span["file_name"], {}).items()
            if span["byte_start"] in place
        }
        assert wrong, "".join(it["rendered"] for it in errors)
        for mutant in wrong:
            mutant.is_viable = False


def outermost(span):
    return outermost(span["expansion"]["span"]) if span["expansion"] else span


def fails(tests, mutant):
    """Whether a program of Rust tests fails with a mutant, or with None."""
    chosen = {"PPCE_MUTANT": str(mutant.number if mutant else 0), "PROPTEST_MAX_SHRINK_ITERS": "0"}
    return subprocess.run(["timeout", "120", tests], env=os.environ | chosen, capture_output=True).returncode
