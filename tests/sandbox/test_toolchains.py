"""What runs outside runs inside, and brings no credentials with it."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import PYTHON, cli, commits, out, write

import shepherd as sp


@pytest.fixture
def home(tmp_path, monkeypatch):
    write(tmp_path / "home/.ssh/id", "DECOY").chmod(0o700)
    write(tmp_path / "home/.local/share/other/token", "DECOY")
    write(tmp_path / "home/notes", "DECOY")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{tmp_path}/home/.local/bin:{os.environ['PATH']}")
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "NPM_", "XDG_CONFIG")):
            monkeypatch.delenv(name)
    return tmp_path / "home"


def program(path, text):
    write(path, text).chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def native(home):
    program(home / ".local/share/tool/versions/2.1.0", "#!/bin/sh\necho ran")
    write(home / ".local/share/tool/versions/login", "DECOY")
    return home / ".local/share/tool/versions/2.1.0"


def npm(home):
    modules = home / ".npm-global/lib/node_modules"
    program(modules / "@scope/tool/bin/cli.js", "#!/usr/bin/env node\nrequire('sibling')")
    write(modules / "sibling/index.js", "console.log('ran')")
    return link(modules / ".bin/tool", "../@scope/tool/bin/cli.js")


def npm_link(home):
    program(home / "code/tool/cli.js", "#!/usr/bin/env node\nrequire('./main')")
    write(home / "code/tool/main.js", "console.log('ran')")
    write(home / "code/tool/package.json", "{}")
    write(home / "code/tool/.env", "DECOY")
    return link(home / "global/node_modules/tool", home / "code/tool") / "cli.js"


def pipx(home):
    venv = home / "elsewhere/venvs/tool"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    write(next(venv.glob("lib/*/site-packages")) / "installed.py", "print('ran')")
    return program(home / "scripts/tool", f"#!{venv}/bin/python\nimport installed")


def current_version(home):
    program(home / "apps/tool/2.5/bin/tool", '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/data"')
    write(home / "apps/tool/2.5/lib/data", "ran\n")
    write(home / "apps/tool/2.5/credentials", "DECOY")
    return link(home / "apps/tool/current", "2.5") / "bin/tool"


def chain_to_the_top_of_home(home):
    write(home / "pyvenv.cfg", "")
    program(home / "tool", f"#!{link(home / 'bin/shell', shutil.copy('/bin/sh', home / 'shell'))}\necho ran")
    return link(home.parent / "alternatives/tool", home / "tool")


async def assert_no_decoy(scope, home):
    assert "DECOY" not in (await scope.sh(f"env; grep -Rs DECOY {home} ~ /run/shepherd")).stdout


@pytest.mark.parametrize("install", [native, npm, npm_link, pipx, current_version, chain_to_the_top_of_home])
async def test_a_link_on_path_is_followed_to_the_installation(project, home, backend, install):
    if install in (npm, npm_link) and not shutil.which("node"):
        pytest.skip("needs node")
    link(home / ".local/bin/tool", install(home))
    assert subprocess.check_output("tool", text=True) == "ran\n"
    async with sp.open(project) as root:
        assert await out(root, "tool") == "ran\n"
        await assert_no_decoy(root, home)


def test_so_is_a_command_that_wrap_names_by_its_full_path(project, home):
    assert cli(project, "wrap", "--", link(home / "off-path/tool", native(home))).stdout == "ran\n"


async def test_a_program_that_is_shown_alone_keeps_its_memory_in_a_fork(project, home):
    link(home / ".local/bin/nap", shutil.copy("/bin/sleep", home / "nap"))
    async with sp.open(project) as root:
        await out(root, "nap 1000 &")
        await out(fork := await root.fork(), "true")
        assert commits(fork, "process.restart")[0].event.restored == ("nap 1000",)


async def test_no_link_or_variable_shows_the_home_or_its_credentials(project, home, backend, monkeypatch):
    for name, target in {"a": "", "b": "notes", "c": ".ssh/id", "d": ".local/bin/d", "e": "absent"}.items():
        link(home / ".local/bin" / name, home / target)
    monkeypatch.setenv("PATH", f"{link(home / 'loop', home)}:{home}/.ssh:{os.environ['PATH']}")
    monkeypatch.setenv("JAVA_HOME", str(home / ".local"))
    monkeypatch.setenv("SSL_CERT_FILE", str(write(home / "both.pem", "-----BEGIN PRIVATE KEY-----\nDECOY")))
    async with sp.open(project) as root:
        await assert_no_decoy(root, home)


async def test_variables_arrive_with_their_files_and_without_logins(project, home, backend, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(write(home / "my certs/ca.pem", "one ")))
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(link(home / "ca.pem", write(home / "real/ca.pem", "two "))))
    monkeypatch.setenv("PIP_INDEX_URL", "https://ann:DECOY@mirror.test/simple?token=DECOY")
    write(home / "my certs/client.key", "DECOY")
    async with sp.open(project) as root:
        shown = await out(root, 'cat "$SSL_CERT_FILE" $NODE_EXTRA_CA_CERTS; echo $PIP_INDEX_URL')
        assert shown == "one two https://mirror.test/simple\n" and not root.head.shell.env
        await assert_no_decoy(root, home)


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
async def test_pip_and_npm_have_their_registries_but_not_their_logins(project, home, backend, monkeypatch):
    certificate = write(home / "certs/ca.pem", "trusted\n")
    pip = f"""\
        [global]
        # The old password: DECOY
        index-url = https://ann:DECOY@pip.test/simple
        extra_index_url =
            https://DECOY@a.test/simple
            https://b.test/simple
        cert = {certificate}
        client-cert = {write(home / "certs/client.pem", "DECOY")}
        """
    write(home / ".config/pip/pip.conf", pip)
    write(
        home / ".npmrc", "\ufeff@my:registry = https://npm.test/ ; ours\r\n//npm.test/:_authToken=DECOY\r\n"
    )
    write(home / "env/pip.conf", "[global]\nindex-url = https://ann:DECOY@pip.test/simple\n")
    monkeypatch.setenv("VIRTUAL_ENV", str(home / "env"))
    async with sp.open(project) as root:
        listed = await out(
            root, f"{PYTHON} -m pip config list; cat {certificate}; npm config get @my:registry"
        )
        assert "index-url='https://pip.test/simple'" in listed and "DECOY" not in listed
        assert r"https://a.test/simple\nhttps://b.test/simple" in listed
        assert listed.endswith("trusted\nhttps://npm.test/\n")
        await assert_no_decoy(root, home)


async def test_settings_that_cannot_be_read_are_named(project, home):
    write(home / ".pip/pip.conf", "index-url = https://ann:DECOY@pip.test/simple\n")
    with pytest.warns(UserWarning, match=r"without the settings in \S+/.pip/pip.conf, which is not"):
        async with sp.open(project) as root:
            await assert_no_decoy(root, home)


async def test_settings_that_are_links_into_the_project_are_left_as_they_are(project, home):
    text = "registry=https://npm.test/\nfund=false\n"
    link(home / ".npmrc", write(project / "npmrc", text))
    async with sp.open(project) as root:
        assert await out(root, "cat ~/.npmrc") == text == (project / "npmrc").read_text()
