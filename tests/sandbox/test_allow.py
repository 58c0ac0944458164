"""`allow`: every server here is the test's own, on loopback, and no name is looked up in the real DNS."""

import base64
import hashlib
import io
import json
import os
import shutil
import socket
import ssl
import subprocess
import tarfile
import threading
import zipfile
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import PYTHON, cli, commits, git, json_lines, make_repository, out, write

import shepherd as sp
from shepherd.sandbox.proxy.allowlist import Allowlist, Host, checked_hosts

ADDRESS = "127.0.0.2"
"""On the host's loopback, but not an address that commands take for the sandbox's own."""
CURL = "curl -sS --fail-with-body"
pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


class Site(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_request(self, *_):
        self.server.seen.append((self.requestline, self.headers))

    def log_message(self, *_):
        pass

    def do_POST(self):
        answer = hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest().encode()
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(answer), answer))


class CompanyProxy(Site):
    """It answers for every host itself."""

    def do_GET(self):
        self.path = "/hello"
        super().do_GET()

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def www(tmp_path):
    return write(tmp_path / "www" / "hello", "hello\n").parent


@pytest.fixture
def serve(www):
    def start(address=ADDRESS, handler=Site, tls=None):
        server = stack.enter_context(ThreadingHTTPServer((address, 0), partial(handler, directory=www)))
        server.seen, server.port, server.handle_error = [], server.server_address[1], lambda *_: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Every name under .test leads to ADDRESS. Gives the names that were looked up."""
    real, asked = socket.getaddrinfo, []

    def look_up(host, *args, **options):
        asked.append(host)
        assert host.endswith(".test") or host.startswith("127.") or host in ("localhost", "::1")
        return real(ADDRESS if host.endswith(".test") else host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return asked


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Example.TEST.", "example.test"),
        ("https://ann:hunter2@example.test/simple/?a=1", "example.test"),
        ("example.test/simple", "example.test"),
        ("http://example.test:8080/", "example.test:8080"),
        (" a.test, b.test\r\n", "a.test b.test"),
        ("*.Example.test:443", "*.example.test:443"),
        ("bücher.test", "xn--bcher-kva.test"),
        ("2001:DB8::1", "[2001:db8::1]"),
        ("[2001:db8::1]:443", "[2001:db8::1]:443"),
        ("*", "*"),
    ],
)
def test_hosts_are_read_as_users_type_them(typed, meant):
    assert checked_hosts([typed]) == checked_hosts(typed) == checked_hosts(meant) == tuple(meant.split())


@pytest.mark.parametrize(
    "allow",
    [[""], [5], True, ["a.test:port"], ["a.test:0"], ["a.*.test"], ["a..test"], ["10.0.0.0/8"], ["u:hunter2@a!b"],
     ["localhost"], ["127.0.0.1"], ["[::1]:80"], ["localhost:47800"]],
)  # fmt: skip
async def test_a_bad_host_is_refused_with_a_hint(project, allow):
    with pytest.raises(sp.InvalidValue) as raised:
        async with sp.open(project, allow=allow):
            pass
    assert raised.value.hint and "hunter2" not in str(raised.value)


def test_what_an_allowlist_covers():
    allowed = Allowlist(["a.test", "*.b.test", "c.test:443"])
    inside = [("a.test", 80), ("a.test", 8443), ("x.b.test", 443), ("y.x.b.test", 80), ("c.test", 443)]
    outside = [("x.a.test", 80), ("b.test", 80), ("xb.test", 80), ("c.test", 80), ("a.test.other", 80)]
    assert [each for each in inside + outside if Host(*each) in allowed] == inside
    everything = Allowlist(["*", "localhost:8080"])
    local = [
        "127.0.0.1",
        "127.1",
        "::1",
        "::ffff:127.0.0.1",
        "0.0.0.0",
        "169.254.7.7",
        "fe80::1",
        "localhost",
    ]
    assert not [name for name in local if everything.may_lead_to(Host(name, 80))]
    assert everything.may_lead_to(Host("192.0.2.1", 80)) and everything.may_lead_to(Host("127.0.0.1", 8080))


async def test_allow_goes_with_neither_the_whole_network_nor_the_portable_backend(project):
    with pytest.raises(sp.InvalidValue, match="whole network"):
        async with sp.open(project, allow=["a.test"], network="host"):
            pass
    with pytest.raises(sp.SandboxUnavailable, match="allowed hosts"):
        async with sp.open(project, allow=["a.test"], backend="portable"):
            pass


async def test_http_reaches_the_allowed_hosts_alone(project, serve, www, names):
    site = serve()
    (www / "big").write_bytes(big := os.urandom(20 << 20))
    digest = hashlib.sha256(big).hexdigest()
    async with sp.open(project, allow=["*.good.test", ADDRESS]) as root:
        url = f"http://www.good.test:{site.port}"
        assert (
            await out(root, f"{CURL} -H 'Host: other.test' '{url}/hello?a=%20' {url}/hello") == "hello\n" * 2
        )
        line, headers = site.seen[0]
        assert (line, headers["Host"]) == ("GET /hello?a=%20 HTTP/1.1", f"www.good.test:{site.port}")
        assert (await out(root, f"{CURL} {url}/big | tee /tmp/big | sha256sum")).startswith(digest)
        assert await out(root, f"{CURL} --data-binary @/tmp/big {url}; rm /tmp/big") == digest
        assert "Content-Length: 6" in await out(root, f"{CURL} -I {url}/hello")
        site.seen.clear()
        with pytest.warns(
            UserWarning, match="bad.test:80 is not an allowed host.*--allow bad.test"
        ) as warned:
            done = await root.sh(f"{CURL} {url}/hello http://bad.test/ http://bad.test/")
            again = await (fork := await root.fork()).sh(f"{CURL} -p http://bad.test/")
        assert done.exit_code and again.exit_code and "--allow bad.test" in again.stderr and len(warned) == 1
        assert [each.event.host for each in commits(fork, "network.refuse")] == ["bad.test:80"] * 2
        assert (await root.sh(f"{CURL} --noproxy '*' {ADDRESS}:{site.port}/hello")).exit_code == 7
        assert len(site.seen) == 1 and "bad.test" not in names
        assert "cannot be reached" in (await root.sh(f"{CURL} http://www.good.test:{unused_port()}")).stdout
        assert "400 Shepherd" in await out(root, "curl -si $HTTP_PROXY/")
        assert not root.head.shell.env


def unused_port():
    with socket.create_server((ADDRESS, 0)) as listener:
        return listener.getsockname()[1]


async def test_a_name_that_leads_to_loopback_needs_that_address_too(project, serve):
    site = serve()
    async with sp.open(project, allow=["*"]) as root:
        with pytest.warns(UserWarning) as warned:
            for host in ("a.test", ADDRESS):
                for tunnel in ("", "-p"):
                    assert (await root.sh(f"{CURL} {tunnel} http://{host}:{site.port}/hello")).exit_code
    assert f"leads to the local address {ADDRESS}" in str(warned[0].message) and not site.seen


async def test_https_with_git(project, serve, www, tmp_path):
    key, certificate = tmp_path / "key.pem", project / "ca.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=git.test"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    make_repository(www)
    git(www, "update-server-info")
    port = serve(tls=tls).port
    async with sp.open(project, allow=[f"git.test:{port}", ADDRESS]) as root:
        clone = f"GIT_SSL_CAINFO=ca.pem git clone -q https://git.test:{port}/.git copy; cat copy/hello"
        assert await out(root, clone) == "hello\n"


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
@pytest.mark.parametrize("address", ["127.0.0.1", ADDRESS])
async def test_pip_and_npm_install_from_a_local_registry(project, serve, www, address):
    url = f"http://{address}:{serve(address).port}"
    with zipfile.ZipFile(write(www / "simple/tiny/tiny-1-py3-none-any.whl", ""), "w") as wheel:
        wheel.writestr("tiny.py", "print('from pip')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    package = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{url}/tiny.tgz"}}
    with tarfile.open(www / "tiny.tgz", "w:gz") as archive:
        for name, text in (("package.json", json.dumps(package)), ("index.js", "console.log('from npm')")):
            (member := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    write(www / "tiny", json.dumps({"name": "tiny", "versions": {"1.0.0": package}}))
    async with sp.open(project, allow=[url]) as root:
        pip = (
            f"{PYTHON} -m pip --isolated --disable-pip-version-check install -q -t . --trusted-host {address}"
        )
        assert await out(root, f"{pip} -i {url}/simple tiny && {PYTHON} tiny.py") == "from pip\n"
        npm = f"npm install --silent --no-audit --no-update-notifier --registry {url} tiny"
        assert await out(root, f"{npm} && node node_modules/tiny") == "from npm\n"


async def test_the_rest_of_the_loopback_stays_the_sandboxs_own(project, serve):
    allowed, other = serve("127.0.0.1"), serve("127.0.0.1")
    async with sp.open(project, allow=[f"localhost:{allowed.port}"]) as root:
        await out(root, f"{PYTHON} -m http.server -b 127.0.0.1 {other.port} > /dev/null 2>&1 &")
        own = f"{CURL} --retry 9 --retry-connrefused --retry-delay 1 localhost:{other.port}/src/app.py"
        assert (await out(root, own)).startswith("one = 1") and not other.seen
        assert await out(await root.fork(), f"{CURL} localhost:{allowed.port}/hello") == "hello\n"


async def test_the_machines_own_proxy_is_used_and_its_login_stays_outside(project, serve, monkeypatch, names):
    company, site = serve("127.0.0.1", CompanyProxy), serve()
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://ann:hunter%402@127.0.0.1:{company.port}")
    monkeypatch.setenv("NO_PROXY", "near.test")
    async with sp.open(project, allow=["far.test", "near.test", ADDRESS]) as root:
        fetch = f"{CURL} far.test/a; {CURL} -p far.test/b; {CURL} near.test:{site.port}/hello"
        assert await out(root, fetch) == "hello\n" * 3 and len(site.seen) == 1 and "far.test" not in names
        assert "hunter" not in await out(root, "env")
    login = "Basic " + base64.b64encode(b"ann:hunter@2").decode()
    assert [(line, headers["Proxy-Authorization"]) for line, headers in company.seen] == [
        ("GET http://far.test/a HTTP/1.1", login),
        ("CONNECT far.test:80 HTTP/1.1", login),
        ("GET /b HTTP/1.1", None),
    ]


@pytest.mark.parametrize("processes", ["keep", "restart"])
async def test_a_process_that_comes_back_in_a_fork_reaches_the_proxy(project, serve, processes):
    site = serve()
    write(
        project / "wait.sh", f"until [ -e go ]; do sleep 0.02; done; {CURL} {ADDRESS}:{site.port}/hello > got"
    )
    async with sp.open(project, allow=[ADDRESS], processes=processes) as root:
        await out(root, "bash wait.sh &")
        fork = await root.fork()
        assert await out(fork, "touch go; until [ -s got ]; do sleep 0.02; done; cat got") == "hello\n"
        assert bool(commits(fork, "process.restart")[0].event.restored) == (processes == "keep")
        assert not root.head.shell.processes[0].env


async def test_in_an_image(project, serve, rootfs, owners):
    site = serve()
    fetch = (
        "exec 3<> /dev/tcp/127.0.0.1/${http_proxy##*:}; "
        f"printf 'GET http://{ADDRESS}:{site.port}/hello HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    )
    async with sp.open(project, image=rootfs, allow=[ADDRESS]) as root:
        assert (await out(root, fetch)).endswith("\r\n\r\nhello\n")


@pytest.mark.parametrize("processes", ["keep", "restart"])
@pytest.mark.filterwarnings("ignore:.*(refused|catch|prompt at step|gave other output)")
async def test_a_fork_of_a_wrapped_agent_repeats_no_request(project, serve, server, processes):
    sites = serve(), serve("127.0.0.1")
    hosts = [f"{site.server_address[0]}:{site.port}" for site in sites]
    fetch = (
        "bash",
        {"command": "".join(f"curl -sf {host}/hello; " for host in [*hosts, "bad.test"]) + "true"},
    )
    server.script = [fetch, fetch, "Done."]
    shutil.copy(Path(__file__).parents[1] / "wrap/agents/plain.py", project)
    async with sp.open(project, allow=hosts, processes=processes) as root:
        await root.run(sp.wrap(f"{PYTHON} plain.py openai"))
        assert [len(site.seen) for site in sites] == [2, 2] and len(commits(root, "network.refuse")) == 1
        await (await root.fork(commits(root, "model.intent")[1])).resume()
        assert [len(site.seen) for site in sites] == [3, 3]
        assert server.requests[3:] == server.requests[1:3]


def test_a_branch_keeps_its_hosts_and_an_imported_one_grants_nothing(project, serve, tmp_path):
    host = f"{ADDRESS}:{serve().port}"
    fetch = f"curl -sf {host}/hello || echo nothing"
    task = f"import shepherd as sp\n@sp.task\nasync def get() -> str:\n    return (await sp.sh({fetch!r})).stdout\n"
    write(project / "get.py", task)
    assert "hello" in cli(project, "run", "get.py:get", "--name", "a", "--allow", host).stdout
    cli(project, "fork", "a@1", "b")
    done = cli(project, "resume", "b", "-q")
    assert done.stdout.strip() == "hello" and not done.stderr

    done = cli(project, "exec", "b", "--allow", "more.test", "--", f"{fetch}; curl -sfI bad.test", status=22)
    assert (
        done.stdout.startswith("hello\n") and "warning: A connection was refused: bad.test:80" in done.stderr
    )
    assert json_lines(project, "log", "b")[-2]["event"]["host"] == "bad.test:80"
    cli(project, "exec", "b", "--no-allow", "--", "true")
    assert cli(project, "exec", "b", "--", fetch).stdout == "nothing\n"

    cli(project, "fork", "a@1", "c")
    cli(project, "export", "c", "--format", "bundle", "-o", tmp_path / "c.bundle")
    cli(project, "import", tmp_path / "c.bundle", "--name", "d")
    done = cli(project, "resume", "d", "-q", "--task", "get.py:get")
    assert (
        done.stdout.strip() == "nothing" and f"This run had --allow {host}, which it now lacks" in done.stderr
    )


async def test_resume_says_when_it_lacks_the_network(project):
    @sp.task
    async def work() -> None:
        await sp.sh("true")

    async with sp.open(project, branch="a", network="host") as root:
        await root.run(work)
    async with sp.open(project, branch="a") as root:
        with pytest.warns(UserWarning, match="This run had --host-network, which it now lacks"):
            await (await root.fork(commits(root, "task.start")[0])).resume(work)
