"""Container images for tests, made of this machine's own busybox and Python."""

import functools
import gzip
import hashlib
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

from harness import ROOT, program

OCI = "application/vnd.oci.image"


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def entry(name, kind=tarfile.REGTYPE, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(data), 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, io.BytesIO(data)


def file(name, text="", **fields):
    return entry(name, data=text.encode(), **fields)


def link(name, to, kind=tarfile.SYMTYPE):
    return entry(name, kind, linkname=str(to))


def layer(*entries):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, data)
    return packed.getvalue()


@functools.cache
def busybox():
    """It serves /www, where /www/cgi-bin/run runs the body of a request in a shell."""
    return layer(
        entry("bin/busybox", data=Path(program("busybox")).read_bytes()),
        *(link(f"bin/{name}", "/bin/busybox") for name in ["sh", "httpd"]),
        file("www/index.html", "from the image"),
        file("www/cgi-bin/run", '#!/bin/sh\necho; eval "$(cat)" 2>&1\n'),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\nweb:x:101:102::/home/web:/bin/sh\n"),
        file("etc/group", "root:x:0:\nstaff:x:50:\n"),
    )


@functools.cache
def python():
    """With the probe in /app."""
    binary = Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", binary.name)
    listed = subprocess.check_output(["ldd", binary, *library.glob("lib-dynload/*.so")], text=True)
    unwanted = re.compile(r"/(test|config-.*|idlelib|lib2to3|pydoc_data|sitecustomize.*)$")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", dereference=True) as archive:
        for path in {str(binary), str(library), *re.findall(r"(/\S+) \(0x", listed)}:
            archive.add(path, filter=lambda info: None if unwanted.search(info.name) else info)
        archive.addfile(link("usr/bin/python3", binary.name)[0])
        archive.add(ROOT / "tests/apps/probe.py", "app/probe.py")
    return packed.getvalue()


SERVES = {
    "Entrypoint": ["httpd", "-f"],
    "Cmd": ["-h", "/www", "-p", "80"],
    "ExposedPorts": {"80/tcp": {}, "53/udp": {}, "9000": {}},
}


def parts(
    layers,
    architecture="amd64",
    contents=None,
    compress=lambda data: gzip.compress(data, 1, mtime=0),
    **config,
):
    """An image's manifest, and all its blobs by their digests."""
    blobs = {}

    def describe(kind, data):
        blobs[digest(data)] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}

    rootfs = {"type": "layers", "diff_ids": [digest(it) for it in contents or layers]}
    settings = {"architecture": architecture, "os": "linux", "config": SERVES | config, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "config": describe("config.v1+json", json.dumps(settings).encode()),
        "layers": [describe("layer.v1.tar+gzip", compress(it)) for it in layers],
    }
    return describe("manifest.v1+json", json.dumps(manifest).encode()), blobs


def layout(folder, layers, **options):
    """Writes an OCI layout, and returns its name as `image` has it."""
    manifest, blobs = parts(layers, **options)
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    for name, data in blobs.items():
        (folder / "blobs" / name.replace(":", "/")).write_bytes(data)
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    index = {
        "schemaVersion": 2,
        "manifests": [manifest | {"annotations": {"org.opencontainers.image.ref.name": "v1"}}],
    }
    (folder / "index.json").write_text(json.dumps(index))
    return f"oci:{folder}:v1"
