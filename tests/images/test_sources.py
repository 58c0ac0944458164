"""Directories, archives, references and Dockerfiles: what is imported, how often, and what is refused."""

import asyncio
import gzip
import os
import shutil
import subprocess
import tarfile

import pytest
from helpers import cli, database, json_value, out, write
from roots import layer, link, make_archive

import shepherd as sp

pytestmark = pytest.mark.usefixtures("owners")


def imports(project):
    """How many images and layers the store has read: the commits that the `images` table leads to."""
    with database(project) as db:
        return db.execute("SELECT count(DISTINCT seq) FROM images").fetchone()[0]


@pytest.mark.parametrize("kind", ["docker", "oci", "oci-directory"])
async def test_layers_are_applied_in_order(project, rootfs, tmp_path, kind):
    first = layer(
        ("a/kept", "1"),
        ("a/gone", "1"),
        ("b/old", "1"),
        ("c/was/directory", "1"),
        ("dev/sda", "x"),
        ("d/old", "1"),
    )
    second = layer(
        ("a/.wh.gone", ""),
        ("b/early", "2"),
        ("b/.wh..wh..opq", ""),
        ("/b/late", "2"),
        ("c/was", "a file"),
        ("d/new", "2"),
        (".wh.d", ""),
        ("lib/through-a-link", "2"),
        link("a/hard", "a/kept", tarfile.LNKTYPE),
        ("a/device", "", {"type": tarfile.CHRTYPE}),
        (os.fsdecode(b"c/\xff"), "not UTF-8"),
    )
    image = make_archive(
        tmp_path / "image", [layer(root=rootfs), first, second], kind, WorkingDir="/new/place"
    )
    async with sp.open(None, image=image, store=project / ".shepherd") as root:
        listing = await out(
            root, "pwd; echo /a/* /b/* /d/*; cat /a/hard /c/was /usr/lib/through-a-link; test ! -e /dev/sda"
        )
        assert listing == "/new/place\n/a/hard /a/kept /b/early /b/late /d/new\n1a file2"
        assert await root.read(b"/c/\xff") == b"not UTF-8"


async def test_a_compressed_tar_file_of_a_root_is_an_image(project, rootfs, tmp_path):
    (image := tmp_path / "root.tar.gz").write_bytes(gzip.compress(layer(("note", "plain"), root=rootfs), 1))
    async with sp.open(project, image=str(image)) as root:
        assert await out(root, "cat /note") == "plain"


async def test_an_image_is_imported_once_and_again_when_it_changes(project, rootfs, tmp_path):
    async def note(image):
        async with sp.open(project, image=image) as root:
            return await root.read("/note")

    directory = shutil.copytree(rootfs, tmp_path / "root", symlinks=True)
    write(directory / "note", "one")
    assert await asyncio.gather(note(directory), note(directory)) == [b"one", b"one"]
    cli(project, "gc", "--grace", "0", "--cache")
    assert (await note(directory), imports(project)) == (b"one", 1)
    write(directory / "note", "two")
    assert (await note(directory), imports(project)) == (b"two", 2)
    base = layer(root=rootfs)
    for text in ("three", "four"):
        assert await note(make_archive(tmp_path / text, [base, layer(("note", text))])) == text.encode()
    assert imports(project) == 2 + 5  # The base, and for each archive its own layer and the image.
    for branch in json_value(project, "ls"):
        cli(project, "discard", branch["name"])
    cli(project, "gc", "--grace", "0")
    assert imports(project) == 0
    assert await note(directory) == b"two"


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../outside", "x")], "'../outside' escapes its root"),
        ([("a/../../outside", "x")], "escapes its root"),
        ([link("up", "../.."), ("up/outside", "x")], "escapes its root through a link"),
        ([link("stolen", "../../etc/passwd", tarfile.LNKTYPE)], "escapes its root"),
        ([link("stolen", "/absent", tarfile.LNKTYPE)], "no file in it"),
        ([("file", "x"), ("file/inner", "x")], "no directory"),
        ([link("loop", "loop"), ("loop/inner", "x")], "no directory"),
        ([("d/" * 300 + "deep", "x")], "nested more than"),
        ([("plain", "x")], "bash"),
    ],
)
async def test_an_unfit_archive_is_refused_with_the_cause(project, tmp_path, members, cause):
    image = make_archive(tmp_path / "unfit.tar", [layer(*members)])
    with pytest.raises(sp.ImageError, match=cause) as refusal:
        async with sp.open(project, image=image):
            pass
    assert "unfit.tar" in str(refusal.value)
    assert not list(tmp_path.parent.glob("outside")) + list(tmp_path.rglob("outside"))
    with sp.Store(project) as store:
        assert store.branches() == {}


async def test_a_link_to_a_path_of_the_host_stays_in_the_root(project, rootfs, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (image := tmp_path / "root.tar").write_bytes(
        layer(link("door", str(outside)), ("door/file", "x"), root=rootfs)
    )
    async with sp.open(project, image=image) as root:
        assert await root.read(outside / "file") == b"x"
    assert list(outside.iterdir()) == []


def test_what_is_no_image_is_refused(project, tmp_path):
    whole = make_archive(tmp_path / "whole.tar", [layer(("note", "precious" * 5000))]).read_bytes()
    files = {
        "cut.tar": whole[:20000],
        "flipped.tar": whole.replace(b"precious", b"previous", 1),
        "text": b"hello",
    }
    files["lacking.tar"] = layer(("manifest.json", '[{"Config": "absent.json", "Layers": []}]'))
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    write(tmp_path / "context/Dockerfile", "FROM absent\n")
    for image, cause in {
        "../cut.tar": "not a whole",
        "../flipped.tar": "is damaged",
        "../text": "not a whole",
        "../lacking.tar": "lacks 'absent.json'",
        "../absent.tar": "There is no",
        "../context": "To build an image, give",
        "../context/Dockerfile": "needs buildah, podman or docker",
        "absent:1": "--image-map",
    }.items():
        said = cli(project, "new", "b", "--image", image, status=1, env={"PATH": str(tmp_path)}).stderr
        assert cause in said and os.path.basename(image) in said, said


def test_a_name_can_stand_for_a_local_image(project, rootfs):
    cli(project, "new", "b", "--image", "docker.io/library/debian:12", "--image-map", f"debian:*={rootfs}")
    assert "ann" in cli(project, "show", "b:/etc/passwd").stdout


@pytest.fixture
def buildah(tmp_path, monkeypatch):
    """With storage of its own, and no registry to ask."""
    if os.geteuid() != 0 or not shutil.which("buildah"):
        pytest.skip("needs buildah, and root")
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{tmp_path}/graph"\nrunroot = "{tmp_path}/run"\n'
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(write(tmp_path / "storage.conf", storage)))
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(write(tmp_path / "registries.conf", "")))
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    monkeypatch.setenv("SHEPHERD_BUILDER", "buildah")


async def test_a_dockerfile_is_built_once_on_a_mapped_base(project, rootfs, buildah):
    text = """\
        FROM debian:12 AS first
        RUN echo $$ $(cat /proc/sys/kernel/random/uuid) > /built && chown 7:8 /built
        from debian:12
        COPY --from=first /built /built
        COPY . /context
        ENV MODE=fast
        WORKDIR /app
        USER ann
        """
    image, builds = sp.Image(write(project / "Dockerfile", text), map={"debian:12": rootfs}), []
    for _ in range(2):
        async with sp.open(project, image=image) as root:
            facts = await out(root, "id -un; pwd; echo $MODE; ls -A /context; cat README")
            assert facts == "ann\n/app\nfast\nDockerfile\nREADME\nsrc\nhello\n"
            builds.append((root.log()[0].other_seq, await root.read("/built")))
    assert builds[0] == builds[1]
    write(project / "Dockerfile", "FROM debian:12\nRUN echo it broke; exit 3\n")
    with pytest.raises(sp.ImageError, match=r"(?s)Dockerfile cannot be built.*it broke"):
        async with sp.open(project, image=image):
            pass


async def test_a_reference_is_taken_from_the_builder_and_then_from_the_store(
    project, rootfs, buildah, monkeypatch
):
    container = subprocess.check_output(["buildah", "from", "scratch"], text=True).strip()
    subprocess.run(["buildah", "copy", "-q", container, rootfs, "/"], check=True)
    subprocess.run(["buildah", "commit", "-q", container, "tiny:1"], check=True)
    for _ in range(2):
        async with sp.open(project, image="tiny:1") as root:
            assert await out(root, "id -un 1200") == "ann\n"
        subprocess.run(["buildah", "rmi", "-af"], check=True)
    with pytest.raises(
        sp.ImageError, match=r"(?s)absent:1 is no file here, and cannot be pulled. buildah said"
    ):
        async with sp.open(project, image="absent:1"):
            pass


@pytest.mark.parametrize(
    ("reference", "full"),
    [("ann/task:1", "docker.io/ann/task:1"), ("python:3.13", "docker.io/library/python:3.13")],
)
async def test_a_short_name_is_looked_for_where_docker_would(
    project, rootfs, tmp_path, monkeypatch, reference, full
):
    """A stand-in for buildah as Debian sets it up, with no registries to search."""
    archive = make_archive(tmp_path / "image.tar", [layer(root=rootfs)])
    script = f"""\
        #!/bin/bash
        case $1 in
            pull) [ "$3" = {full} ] && touch {tmp_path}/pulled || {{ echo did not resolve to an alias; exit 125; }};;
            inspect) [ "$5" = {full} ] && [ -e {tmp_path}/pulled ] && echo 1234;;
            push) cp {archive} "${{3#docker-archive:}}";;
        esac
        """
    write(tmp_path / "bin/buildah", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("SHEPHERD_BUILDER", "buildah")
    async with sp.open(project, image=reference) as root:
        assert await out(root, "id -u") == "0\n"
    with pytest.raises(sp.ImageError, match="did not resolve"):
        async with sp.open(project, image="registry.test/ann/task:1"):
            pass
