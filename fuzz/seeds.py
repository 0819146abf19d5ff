"""Writes the seed corpus of each fuzz target. Usage: seeds.py CORPUS UNIKERNEL"""

import gzip
import io
import re
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IMAGE_CONFIG = (
    b'{"os":"linux","architecture":"amd64","rootfs":{"diff_ids":[]},"config":{"Cmd":["a"],'
    b'"Entrypoint":["b"],"Env":["A=1"],"User":"1:2","WorkingDir":"/","ExposedPorts":{"80/tcp":{}}}}'
)
MANIFEST = b'{"config":{"digest":"@","size":1},"layers":[{"digest":"@","size":1}]}'
INDEX = b'{"manifests":[{"digest":"@","size":1,"platform":{"os":"linux"},"annotations":{"a":"b"}}]}'
DOCKER_MANIFEST = b'[{"Config":"c.json","RepoTags":["a:1"],"Layers":["link"]}]'
SYN, ACK, FIN = 2, 16, 1
STATEMENTS = [
    b"SELECT a, 'b''c', E'd\\'', $t$e$t$, $1, 1.5e3 FROM t /* /* f */ */ WHERE g IN (1, 2) -- h\n; COMMIT",
    b"WITH w AS (DELETE FROM t RETURNING *) INSERT INTO u VALUES " + b", ".join([b"(1, f('a'))"] * 12),
    b"SELECT U&'a' UESCAPE '!', b'1', x'f', n'a'\n'b', U&\"t\".c, ARRAY[1][1:2] FROM pg_class c FOR UPDATE",
    b"SAVEPOINT \"a\"; SET a.b = 'c'; SELECT set_config('a', 'b', true); COPY t TO STDOUT; FETCH 1 c",
]


def tar(files: dict[str, bytes], kind: int = tarfile.GNU_FORMAT) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=kind) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        link = tarfile.TarInfo("link")
        link.type = tarfile.SYMTYPE
        link.linkname = f"../{name}"
        archive.addfile(link)
        return buffer.getvalue()


def segment(toward: int, flags: int, data: bytes = b"") -> bytes:
    """Encodes one TCP segment in the input format of the target `frames`."""
    return struct.pack(">BBB11xBBH4x", 1, 20 + len(data), toward, 0, flags, 9000) + data


def message(tag: bytes, body: bytes) -> bytes:
    """Encodes one message of PostgreSQL's protocol."""
    return tag + struct.pack("!i", len(body) + 4) + body


def compressions(plain: bytes) -> list[bytes]:
    return [plain, gzip.compress(plain), subprocess.check_output(["zstd", "-c"], input=plain)]


def seeds(unikernel: bytes) -> dict[str, list[bytes]]:
    pages = [path.read_bytes() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]]
    settings = [path.read_bytes() for path in ROOT.glob("examples/**/*.toml") if path.stem != "Cargo"]
    examples = [block for page in pages for block in re.findall(rb"```toml\n(.*?)```", page, re.S)]
    sheets = [path.read_bytes()[:600] for path in ROOT.glob("examples/clinic/*.csv")]
    sheets += [b'{"address":"reports/a","body":"b"}\n', b"key;person;load\na;alice;1,5\n"]
    sheets += ["name\troles\ttrainer\nbob\ta\ttom\n".encode("utf-16")]
    exchange = segment(0, ACK) + segment(0, ACK, b"hello") + b"\4\2hi\5\0\6\0" + segment(0, ACK | FIN)
    files = {"etc/a": b"text", "b/.wh.c": b"", "long" * 30: b""}
    return {
        "unikernel": [unikernel],
        "hypercalls": [
            bytes([port, 4, 0, 1, 0, 1, 0, 4, 0, 2, 0, 0, 2]).ljust(19, b"\0") for port in range(9)
        ],
        "frames": [segment(0, SYN) + exchange, b"\2\0" + segment(1, SYN | ACK) + segment(1, ACK, b"hello")],
        "messages": [bytes([kind, 2, 0, 0, 0]) for kind in range(4)],
        "policy": settings + examples,
        "paths": [b"players/bob/x", b"a/%2e%2E/Players/b%6Fb;x\\", b"sessions/a%2Fb/one", b"reports/a/b"],
        "manifests": [
            b"\n".join([IMAGE_CONFIG, MANIFEST, INDEX]),
            *compressions(tar({"manifest.json": DOCKER_MANIFEST, "c.json": IMAGE_CONFIG})),
        ],
        "layers": [bytes([0, 2, 1, 0, 0, 12, 0, 0, 0, 1, 8, 0, 0, 0, 0]), tar(files, tarfile.PAX_FORMAT)]
        + compressions(tar(files)),
        "sql": STATEMENTS,
        "wire": [
            message(b"Q", b"SELECT 1\0"),
            message(b"P", b"s\0SELECT $1\0\0\1\0\0\0\x17") + message(b"D", b"Ss\0") + message(b"H", b""),
            message(b"B", b"p\0s\0\0\1\0\0\0\1\0\0\0\1a\0\1\0\1") + message(b"E", b"p\0\0\0\0\1"),
            message(b"C", b"Pp\0") + message(b"S", b"") + message(b"X", b""),
            message(b"", b"\0\3\0\0user\0a\0options\0-c a.b=c\0\0"),
        ],
        "imports": [bytes([options]) + sheet for sheet in sheets for options in [0, 1, 3]],
    }


if __name__ == "__main__":
    for target, inputs in seeds(Path(sys.argv[2]).read_bytes()).items():
        directory = Path(sys.argv[1], target)
        directory.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            (directory / f"seed-{number}").write_bytes(content)
