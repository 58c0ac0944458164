"""Who the page's server answers, the export's warning, and notebooks."""

import json
from contextlib import closing
from html.parser import HTMLParser
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from browser import ui
from helpers import cli


def test_it_needs_the_token_and_checks_host_and_origin(project):
    cli(project, "new", "main")
    with ui(project) as link:
        url = urlsplit(link)

        def status(path, body=None, **headers):
            connection = HTTPConnection(url.netloc)
            connection.request("POST" if body else "GET", path, body, headers)
            code = connection.getresponse().status
            connection.close()
            return code

        own = {"Authorization": f"Bearer {url.query.partition('=')[2]}"}
        fork = json.dumps({"seq": 1, "branch": "main", "name": "", "note": "", "model": "", "run": False})
        assert (
            url.hostname == "127.0.0.1" and status(f"/?{url.query}") == status("/api/overview", **own) == 200
        )
        assert (
            status("/")
            == status("/?token=%C3%A9")
            == status("/api/overview")
            == status("/api/fork", fork)
            == 401
        )
        for host in ("evil.example", f"127.0.0.1.evil.example:{url.port}", "localhost:1@evil.example"):
            assert status(f"/?{url.query}", Host=host) == 403
        for origin in ("http://evil.example", "null", "http://127.0.0.1:1"):
            assert status("/api/fork", fork, Origin=origin, **own) == 403
        assert status("/api/fork", **own) == status("/../etc/passwd", **own) == 404
        assert (
            status("/api/commit?seq=x", **own)
            == status("/api/fork", "[", **own)
            == status("/api/steps", **own)
            == 400
        )
        assert status("/api/locate?ref=nothing", **own) == 409
        assert len(json.loads(cli(project, "ls", "--json").stdout)) == 1
        assert status("/api/fork", fork, Origin=f"http://{url.netloc}", **own) == 200
        assert "Give another" in cli(project, "ui", "--port", url.port, status=1).stderr


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("sk-ant-" + "a1" * 20, "an API key"),
        ("DB_PASSWORD=hunter2hunter2", "a password"),
        ("my own plain phrase", "your secret variables"),
    ],
)
async def test_an_export_warns_of_secrets_without_repeating_them(root, project, text, kind):
    await root.write("settings", f"\n{text}\n")
    done = cli(project, "export", "main", "--format", "html", env={"MY_TOKEN": "my own plain phrase"})
    assert kind in done.stderr and "at step 2" in done.stderr and text not in done.stderr
    assert done.stdout.startswith("<!doctype html>")


async def test_a_notebook_gets_scopes_commits_and_diffs_as_text(root):
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag in ("div", "b", "code", "pre", "table", "tr", "td")

        def handle_data(self, data):
            seen.append(data)

    await root.sh("echo '<script>x</script>' | tee '<img src=x>'")
    for value in (root, root.head, await root.diff()):
        seen = []
        Reader().feed(value._repr_html_())
        assert "<script>x</script>" in "".join(seen) and "<img src=x>" in "".join(seen)


def test_a_change_is_made_only_if_its_preview_still_holds(project):
    cli(project, "new", "main")
    cli(project, "exec", "main", "--", "echo theirs > file")
    with ui(project) as link:
        url = urlsplit(link)

        def post(route, **more):
            with closing(HTTPConnection(url.netloc)) as connection:
                body = {"action": "apply", "seq": 3, "branch": "main", "on_conflict": "theirs", **more}
                connection.request("POST", f"/api/{route}?{url.query}", json.dumps(body))
                return json.load(connection.getresponse())

        seal = post("preview")["seal"]
        (project / "file").write_text("mine\n")
        assert "nothing was done" in post("confirm", seal=seal)["error"]
        assert (project / "file").read_text() == "mine\n"
        assert "Applied 1 change" in post("confirm", seal=post("preview")["seal"])["done"]
