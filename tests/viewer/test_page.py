"""The page, in a real browser."""

import asyncio
import json
import threading

import pytest
from browser import CHROMIUM, chromium, confirm, shows, ui
from crew import crew, implement, scripted_workers
from helpers import call, cli, png
from model_server import ModelServer, turn
from playwright.async_api import expect

import shepherd as sp
from shepherd.meta import Edit, optimize, supervise
from shepherd.meta.treerl import Sampler
from shepherd.suites import TerminalSuite

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
MARKUP = "</script><img src=x onerror=window.ran=1><b>bold</b>"
NAME = "<img src=x onerror=window.ran=1>\u202etxt.exe"


async def test_a_run_is_followed_forked_compared_merged_applied_and_reverted(project, monkeypatch):
    go_on = threading.Event()

    def script(body):
        word = "blue" if "Use blue." in json.dumps(body) else "red"
        assert turn(body) != 1 or go_on.wait(120)
        return [
            ("bash", {"command": "echo started"}),
            ("bash", {"command": f"echo {word} > colour"}),
            f"It is {word}.",
        ][turn(body)]

    with ModelServer(script) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        async with chromium() as page, sp.open(project, model="openai:claude") as root:
            with ui(project) as link:
                await page.goto(link)
                await shows(page, "#heading", "import")
                running = asyncio.create_task(root.run(implement, "Paint it."))
                await shows(page, "#rows", "$ echo started")
                await shows(page, "#drawing", "running")
                go_on.set()
                await running
                await root.close()
                await shows(page, "#pane", "It is red.")
                await shows(page, "#heading", "So far: 3 calls, 300 in")

                await page.locator("#drawing .dot").nth(5).click()
                await shows(page, "#pane", "echo started")
                await page.keyboard.press("2")
                await expect(page.locator("#pane .message")).to_have_count(3)
                await page.keyboard.press("f")
                await page.get_by_label("Note").fill("Use blue.")
                await page.get_by_label("Model").fill("nonsense")
                await page.get_by_role("button", name="Fork", exact=True).click()
                await shows(page, "dialog [role=alert]", "names no model")
                await page.get_by_label("Model").fill("anthropic:other")
                await page.get_by_label("Name").fill("blue")
                await confirm(page, "Fork")
                await shows(page, "#pane", "It is blue.")
                await shows(page, "#heading", "task.end")
                assert server.requests[-1]["model"] == "other"

                await page.get_by_role("tab", name="Compare").click()
                await shows(page, "#pane", "They part after step 5.")
                await expect(page.locator(".column")).to_contain_text(["Use blue.", "echo red"])
                await shows(page, ".patch", "-blue+red")

                await page.keyboard.press("m")
                await shows(page, "dialog .body", "colour: ")
                await expect(page.get_by_role("button", name="Merge", exact=True)).to_be_disabled()
                await page.keyboard.press("Escape")
                await page.goto(f"{link}#main@5")
                await shows(page, "#heading", "step 5")
                await page.keyboard.press("r")
                await shows(page, "dialog .patch", "-red")
                await confirm(page, "Revert")
                await shows(page, "#branch", "5 steps")
                await page.keyboard.press("]")
                await page.keyboard.press("m")
                await shows(page, "dialog .patch", "+blue")
                await confirm(page, "Merge")
                await shows(page, "#heading", "merge")

                await page.keyboard.press("a")
                await expect(page.get_by_role("button", name="Apply", exact=True)).to_be_enabled()
                await shows(page, "dialog .patch", "+blue")
                await confirm(page, "Apply")
                assert (project / "colour").read_text() == "blue\n"


async def test_markup_stays_text_live_and_exported_and_large_things_come_in_pages(project, tmp_path):
    model = sp.ScriptedModel([[MARKUP, call("bash", command=f"echo '{MARKUP}' | tee '{NAME}'")], "Done."])
    async with sp.open(project, model=model, limits=sp.Limits(output=60_000_000)) as root:
        await root.run(implement, MARKUP)
        root.annotate(reward=MARKUP, **{MARKUP: MARKUP})
        marked = root.log()[5]
        await (await root.fork(name="large")).sh(
            "yes 123456789 | head -c 50M; echo end; head -c 5M /dev/urandom > blob"
        )
    assert cli(project, "export", "main", "--format", "html", "-o", tmp_path / "page.html").stderr == ""
    async with chromium() as page:
        with ui(project) as link:
            for address in ((tmp_path / "page.html").as_uri(), link):
                await page.goto(f"{address}#{marked.id}")
                await expect(page.locator("#pane > pre").nth(1)).to_have_text(MARKUP)
                await shows(page, "#pane .path", NAME.replace("\u202e", "\\u202e"))
                for key, text in (("2", MARKUP), ("3", f"+{MARKUP}"), ("4", "\\u202etxt.exe")):
                    await page.keyboard.press(key)
                    await shows(page, "#pane", text)
                await page.keyboard.press("/")
                await page.keyboard.type("DONE.")
                await page.locator("#results .step", has_text="model.outcome").click()
                await shows(page, "#heading", "step 7")
                await page.keyboard.press("t")
                await expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")
                assert await page.locator("img").count() == 0 and await page.evaluate("window.ran") is None
                assert await page.get_by_role("button", name="Fork").count() == (address == link)
            await page.goto(f"{link}#large")
            await page.keyboard.press("1")
            await shows(page, "#pane", "Binary files")
            assert len(await page.inner_text("body")) < 100_000
            await page.get_by_role("button", name="End").click()
            await shows(page, "#pane", "123456789\nend")
            await page.keyboard.press("4")
            await page.get_by_role("button", name="blob").click()
            await shows(page, ".content", "A binary file of 5.2 MB.")


FLOW = "import shepherd as sp\n@sp.task\nasync def echo(question: str) -> str:\n    return question[:1]\n"


class Policy:
    async def complete(self, request):
        info = {
            "prompt_offset": 0,
            "new_prompt_token_ids": [1],
            "completion_token_ids": [2],
            "logprobs": [-1.0],
        }
        return sp.Reply(sp.Message("assistant", "```bash\ntrue\n```"), info=info)


async def test_interventions_candidates_and_advantages(project):
    async def proposer(evidence):
        return (
            None
            if evidence.candidates[1:]
            else Edit(0, FLOW.replace("[:1]", ""), "Keep it whole.", tuple(evidence.runs[0])[:1], ())
        )

    workers = scripted_workers(True, a={"": ["echo a >> README"]}, b={"": ["echo b >> README"]})
    rows = {split: [{"question": split, "answer": split}] for split in ("train", "dev", "test")}
    async with sp.open(project, model=workers) as root:
        await supervise(await root.fork(name="team"), crew("a", "b"))
        await optimize(
            await root.fork(name="flow"),
            sp.load_task(FLOW, "echo"),
            **rows,
            proposer=proposer,
            path="flow.py",
        )
        suite, rl = TerminalSuite(1, 1), await root.fork(name="rl", model=Policy())
        await Sampler(
            rl, suite.agent().options(max_turns=2), roots=2, branches=1, choose="uniform", keep=True
        ).sample(suite.examples())
    async with chromium() as page:
        await page.set_viewport_size({"width": 1366, "height": 2000})
        with ui(project) as link:
            await page.goto(f"{link}#team@1")
            await expect(page.locator("#drawing .mark")).to_contain_text(["conflict", "handoff"])
            await expect(page.locator("#drawing .dot.intervention").first).to_contain_text(
                "other agents' work"
            )
            for text in ("score 1", "score 0", "reward 0", "advantage 0"):
                await shows(page, "#drawing", text)
            await page.locator("#names a[title^='flow/']").first.click()
            await page.get_by_role("tab", name="Candidates").click()
            await expect(page.locator(".candidate summary")).to_contain_text(
                ["dev 0", "dev 1From 0: Keep it whole."]
            )


async def test_after_the_demo_its_branches_are_shown_and_can_be_forked(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "no store" in cli(tmp_path, "ui", status=1).stderr
    cli(tmp_path, "demo")
    async with chromium() as page:
        with ui(tmp_path) as link:
            await page.goto(f"{link}#first-try@6")
            await expect(page.locator("#names a")).to_have_text(
                ["main", "first-try", "retry-1", "retry-2", "retry-3"]
            )
            await page.get_by_role("button", name="Fork").click()
            await page.get_by_label("Note").fill("Use the mean.")
            await confirm(page, "Fork")
            await shows(page, "#pane", "Fixed the median.")

            # A fork of the meta-agent makes its own forks, though their names are taken.
            await page.goto(f"{link}#main@6")
            await shows(page, "#heading", "step 6")
            await page.keyboard.press("f")
            await page.get_by_label("Name").fill("again")
            await confirm(page, "Fork")
            await shows(page, "#branch", "again")
            await shows(page, "#branch", "done")
            await expect(page.locator("#names a[title^='retry-2']")).to_have_count(2)

            await page.goto(f"{link}#main")
            await shows(page, ".process", "counter.pyA fork keeps it, with its memory.")


async def test_images_are_shown_and_a_finished_agent_takes_a_note(project, server, tmp_path):
    (project / "plot.png").write_bytes(png(30, 20))
    server.script = [("read_file", {"path": "plot.png"}), "It is grey.", "Quite grey."]
    async with sp.open(project, model="openai:test") as root:
        await root.run(implement, "Look.")
    cli(project, "export", "main", "--format", "html", "-o", tmp_path / "page.html")
    async with chromium() as page:
        with ui(project) as link:
            for address in ((tmp_path / "page.html").as_uri(), link):
                await page.goto(f"{address}#main")
                await page.get_by_role("tab", name="Conversation").click()
                await expect(page.locator(".message.tool img")).to_have_js_property("naturalWidth", 30)
            await page.get_by_role("tab", name="Files").click()
            await page.get_by_role("button", name="plot.png").click()
            await expect(page.locator(".content img")).to_have_js_property("naturalWidth", 30)

            await page.keyboard.press("f")
            await page.get_by_label("Note", exact=True).fill("How grey?")
            await confirm(page, "Fork")
            await shows(page, "#rows", "Quite grey.")
