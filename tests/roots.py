"""Small root filesystems made of the host's own programs, archives of them, and Harbor tasks to run in them."""

import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import zstandard
from helpers import write

PROGRAMS = "bash sh cat chmod chown env id ln ls mkdir mv rm sleep stat touch".split()  # noqa: SIM905


def add_programs(root, names):
    """With the libraries that they need."""
    paths = [shutil.which(name, path="/usr/bin:/bin:/usr/sbin:/sbin") for name in names]
    _copy(root, paths)
    add_libraries(root, paths)


def add_libraries(root, programs):
    libraries = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    _copy(root, set(re.findall(r"\s(/\S+) \(", libraries)))


def _copy(root, paths):
    for path in paths:
        (target := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


def make_root(root):
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    add_programs(root, PROGRAMS)
    write(root / "etc/passwd", "root:x:0:0::/root:/bin/bash\nann:x:1200:1300::/home/ann:/bin/bash\n")
    write(root / "etc/group", "root:x:0:\nstaff:x:1300:\nextra:x:1400:ann\n")
    (root / "root").mkdir()
    return root


def layer(*members, root=None):
    """A tar file's bytes. Each member is a name, its text or None for a directory, and attributes of a TarInfo."""

    def as_roots(member):
        member.uid = member.gid = 0
        return member

    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        if root:
            archive.add(root, ".", filter=as_roots)
        for name, text, *attributes in members:
            member = tarfile.TarInfo(name)
            if text is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            content = text if isinstance(text, bytes) else (text or "").encode()
            member.size = len(content)
            for key, value in (attributes[0] if attributes else {}).items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def link(name, target, kind=tarfile.SYMTYPE):
    return name, "", {"type": kind, "linkname": target}


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def make_archive(path, layers, kind="docker", **config):
    """`kind` is docker, oci or oci-directory. The layers of an OCI image are compressed, in two ways by turns."""
    description = json.dumps({"config": config, "rootfs": {"diff_ids": list(map(_digest, layers))}}).encode()
    if kind == "docker":
        names = [f"{number}/layer.tar" for number in range(len(layers))]
        manifest = json.dumps([{"Config": "config.json", "Layers": names}])
        files = {
            **dict(zip(names, layers, strict=True)),
            "config.json": description,
            "manifest.json": manifest,
        }
    else:
        packed = [(gzip.compress(each, 1), zstandard.compress(each))[n % 2] for n, each in enumerate(layers)]
        listed = {
            "config": {"digest": _digest(description)},
            "layers": [{"digest": _digest(each)} for each in packed],
        }
        blobs = [*packed, description, manifest := json.dumps(listed).encode()]
        foreign = {"digest": "sha256:0", "platform": {"architecture": "s390x", "os": "linux"}}
        index = json.dumps({"manifests": [foreign, {"digest": _digest(manifest)}]}).encode()
        files = {f"blobs/{_digest(blob).replace(':', '/')}": blob for blob in blobs}
        files |= {"index.json": index, "oci-layout": b"{}"}
    if kind == "oci-directory":
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    else:
        path.write_bytes(layer(*files.items()))
    return path


def make_task(directory, *, solve="echo 42 > answer", test=None, toml="", instruction="Write 42 to answer."):
    """By default its reward is 1 if /app/answer holds 42."""
    passed = '[ "$(cat /app/answer)" = 42 ] && echo 1 || echo 0'
    write(directory / "task.toml", f'version = "1.0"\n{toml}\n')
    write(directory / "instruction.md", instruction)
    write(directory / "environment/Dockerfile", "FROM debian:12\nWORKDIR /app\n")
    write(directory / "solution/solve.sh", f"#!/bin/bash\n{solve}\n")
    write(directory / "tests/test.sh", f"#!/bin/bash\n{test or f'({passed}) > /logs/verifier/reward.txt'}\n")
    return Path(directory)
