"""What can be done in the page, and how each thing is undone, in a real browser."""

import asyncio
import os
import shutil
import threading
from pathlib import Path

import pytest
from browser import CHROMIUM, chromium, confirm, press, shows, ui
from crew import implement
from helpers import cli, git, json_value, make_repository, write
from model_server import fault, turn
from playwright.async_api import expect
from wrapping import plain

import shepherd as sp

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


async def undo(page, verb):
    await page.locator("#notice").get_by_role("button", name="Undo").click()
    await confirm(page, verb)


def branches(project):
    return {each["name"]: each["head"] for each in json_value(project, "ls")}


async def test_a_revert_a_fork_a_discard_and_a_merge_are_undone(project, server):
    server.script = [("bash", {"command": "echo 1 > one"}), ("bash", {"command": "echo 2 > two"}), "Done."]
    async with sp.open(project, model="openai:test") as root:
        await root.run(implement, "Count.")
        await (await root.fork(name="side")).sh("touch three")
    at_first = branches(project)
    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#main@t1")
            await shows(page, "#heading", "Turn 1")
            await page.keyboard.press("r")
            await shows(page, "dialog", "Leaving: 2 turns of the conversation, in 7 steps.")
            await confirm(page, "Revert")
            await shows(page, "#branch", "5 steps")
            await undo(page, "Revert")
            await shows(page, "#branch", "12 steps")

            await page.goto(f"{link}#main@t2")
            await shows(page, "#heading", "Turn 2")
            await page.keyboard.press("f")
            await page.get_by_label("Name").fill("anew")
            await confirm(page, "Fork")
            await shows(page, "#branch", "anew12 steps, done")
            assert server.requests[3:] == server.requests[1:3]
            await undo(page, "Discard")
            await expect(page.locator("#names a")).to_have_count(2)
            await undo(page, "Bring back")
            await shows(page, "#branch", "anew12 steps, done")
            await press(page, "Discard…")
            await confirm(page, "Discard")

            await page.goto(f"{link}#side")
            await shows(page, "#pane", "touch three")
            await page.keyboard.press("m")
            await confirm(page, "Merge")
            await shows(page, "#branch", "main13 steps")
            await page.reload()
            await shows(page, "#branch", "main13 steps")
            await press(page, "History")
            await shows(page, "dialog .listed >> nth=0", "Merged 1 change into main.")
            await page.locator("dialog").get_by_role("button", name="Undo").first.click()
            await confirm(page, "Revert")
            assert branches(project) == at_first
        with ui(project) as link:  # Former heads are in the store, and so outlast the server.
            await page.goto(f"{link}#main")
            await press(page, "Former heads (3)")
            await press(page, "Look")
            await shows(page, "#heading", "merge")
            await page.goto(f"{link}#main")
            await press(page, "Former heads (3)")
            await press(page, "Go back to it…")
            await confirm(page, "Revert")
            await shows(page, "#branch", "main13 steps")


async def test_a_late_answer_does_not_take_away_a_new_fork(project):
    cli(project, "new", "main")
    is_held, forked = asyncio.Event(), asyncio.Event()

    async def hold(route):
        answer = await route.fetch()
        is_held.set()
        await forked.wait()
        await route.fulfill(response=answer)

    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#main")
            await press(page, "Fork…")
            await page.route("**/api/overview*", hold, times=1)
            await is_held.wait()
            await page.get_by_label("Name").fill("anew")
            await confirm(page, "Fork")
            await shows(page, "#branch h2", "anew")
            async with page.expect_request("**/api/overview*"):  # The next poll follows the late answer.
                forked.set()
            await shows(page, "#branch h2", "anew")


async def test_your_directory_is_applied_to_synced_from_and_given_a_git_branch(project):
    make_repository(project)
    cli(project, "new", "main")
    script = "chmod +x src/app.py; ln -s /etc/passwd link; touch src/new; echo theirs > README"
    cli(project, "exec", "main", "--", script)
    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#main")
            await press(page, "Apply…")
            for text in (f"This writes to {project}", "mode 644 to 755", "added, link to /etc/passwd"):
                await shows(page, "dialog", text)

            write(project / "README", "mine\n")
            await shows(page, "dialog [role=status]", "The files have changed")
            await expect(page.get_by_role("button", name="Apply", exact=True)).to_be_disabled()
            await page.get_by_label("Settle the conflicts").select_option("theirs")
            await shows(page, "dialog .body", "-mine+theirs")
            await confirm(page, "Apply")
            assert (project / "README").read_text() == "theirs\n" and (project / "link").is_symlink()
            await press(page, "Undo apply…")
            await shows(page, "dialog .body", "linkdeleted")
            await confirm(page, "Take back")
            assert (project / "README").read_text() == "mine\n" and not os.path.lexists(project / "link")

            await press(page, "Apply…")
            await press(page, "Make a Git branch instead…")
            await page.get_by_label("Git branch").fill("agent/x")
            await confirm(page, "Make Git branch")
            assert git(project, "show", "agent/x:README").stdout == "theirs\n"
            git(project, "worktree", "add", project.parent / "other", "agent/x")
            await page.locator("#notice").get_by_role("button", name="Undo").click()
            await press(page, "Delete")
            await shows(page, "dialog [role=alert]", "it is checked out")
            git(project, "worktree", "remove", project.parent / "other")
            await confirm(page, "Delete")
            assert "agent/x" not in git(project, "branch").stdout

            await press(page, "Sync…")
            await shows(page, "dialog .body", "README: ")
            await page.get_by_label("Settle the conflicts").select_option("mark")
            await confirm(page, "Sync")
            assert "theirs\n=======\nmine\n" in cli(project, "show", "main:README").stdout
            await undo(page, "Revert")
            assert cli(project, "show", "main:README").stdout == "theirs\n"


async def test_a_run_that_stops_says_why_and_goes_on_with_other_limits_and_another_model(project, server):
    busy, recovered = [fault(529, "Overloaded", 0.01)], threading.Event()

    def script(body):
        if body["model"] == "typo":
            return fault(404, "No such model")
        if turn(body) == 1 and busy:
            return busy.pop()
        assert turn(body) != 1 or recovered.wait(120)
        return ("bash", {"command": "true"}) if turn(body) < 3 else f"Answer {turn(body)}."

    server.script = script
    cli(project, "run", "Go.", "--name", "main", "--model", "openai:typo", "--max-turns", 2, status=1)
    assert "Stopped: openai:typo" in cli(project, "log", "main").stdout
    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#main")
            await shows(page, "#branch", "stopped")
            await shows(page, ".cause", "No such model")
            await press(page, "Resume…")
            await page.get_by_label("Model").fill("openai:right")
            await confirm(page, "Resume")
            await shows(page, ".cause", "Trying again, as openai:right answered 529 (Overloaded)")
            recovered.set()
            await shows(page, ".cause", "2 turns")
        with ui(project) as link:
            await page.goto(f"{link}#main@3")
            await shows(page, "#pane", "Modelopenai:right")
            await shows(page, ".cause", "2 turns")
            await press(page, "Resume…")
            await page.get_by_label("Most turns").fill("3")
            await confirm(page, "Resume")
            await shows(page, ".cause", "3 turns")
            await expect(page.get_by_role("button", name="Resume…")).to_be_visible()
            cli(project, "resume", "main", "--max-turns", 9)
            await shows(page, "#branch", "done")
            await expect(page.locator(".cause")).to_have_count(0)

            finished = branches(project)
            await press(page, "Follow up…")
            await page.get_by_label("Note").fill("And then?")
            await confirm(page, "Follow up")
            await shows(page, "#rows", "doneAnswer 4.")
            await expect(page.get_by_role("button", name="Follow up…")).to_be_visible()
            await undo(page, "Revert")
            assert branches(project) == finished


async def test_a_note_reaches_a_wrapped_agent_that_has_ended_and_is_refused_if_nobody_would_read_it(
    project, server
):
    shutil.copytree(Path(__file__).parent.parent / "wrap" / "agents", project / "programs")
    server.script = lambda body: "Heard." if "Listen." in str(body) else "Done."
    async with sp.open(project) as root:
        await root.run(plain("openai"))
    async with chromium() as page:
        with ui(project) as link:
            for ref in ("main@0", "main"):
                await page.goto(f"{link}#{ref}")
                await shows(page, "#heading", "import" if ref == "main@0" else "task.end")
                await page.keyboard.press("f")
                await page.get_by_label("Note", exact=True).fill("Listen.")
                await press(page, "Fork")
                if ref == "main@0":
                    await shows(page, "dialog [role=alert]", "No agent would read the note")
                    assert list(branches(project)) == ["main"]
                    await page.keyboard.press("Escape")
            await shows(page, "#rows", "t2Heard.")
            await page.goto(f"{link}#main")
            await shows(page, "#branch h2", "main")
            await press(page, "Follow up…")
            await page.get_by_label("Note").fill("Listen.")
            await confirm(page, "Follow up")
            await shows(page, "#rows", "t2Heard.")
