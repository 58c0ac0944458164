"""Finding one's way in the page: turns, files through time, search, addresses and results, in a real browser."""

import pytest
from browser import CHROMIUM, chromium, press, shows, ui
from crew import implement
from helpers import call, cli, write
from playwright.async_api import expect
from roots import make_task

import shepherd as sp
from shepherd.suites import HarborSuite, evaluate

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

SCRIPT = [
    ["First, a line.", call("bash", command="echo first >> zz")],
    call("bash", command="echo second >> zz; seq 90000 | sed s/^54321$/Needle/; rm README"),
    call("bash", command="mv zz zzz"),
    call("bash", command="sed -i s/start/third/ zzz"),
    "Done.",
]


@pytest.fixture
async def project(project):
    for number in range(80):
        write(project / f"file{number}", "")
    write(project / "zz", "start\nkept\n")
    async with sp.open(project, model=sp.ScriptedModel(SCRIPT)) as root:
        await root.run(implement, "Write.")
        await root.fork("main@t2", name="early")
        side = await root.fork(name="side")
        await side.sh("echo fourth >> zzz")
        await root.merge(side)
    return project


async def test_turns_open_into_commits_and_a_file_is_followed_to_the_turn_that_wrote_each_line(project):
    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#main")
            await expect(page.locator(".row .label")).to_have_text(
                ["import", "task", "t1", "t2", "t3", "t4", "t5", "done", "merge"]
            )
            first = page.locator(".row", has_text="First")
            await expect(first).to_contain_text("First, a line.$ echo first >> zzzz")
            await first.click()
            await shows(page, "#pane", "SaidFirst, a line.Did$ echo first >> zzChanged")
            await first.get_by_role("button", name="Commits").click()
            await expect(page.locator("#rows .kind")).to_have_text(
                ["model.intent", "model.outcome", "shell.intent", "shell.outcome"]
            )

            await page.goto(f"{link}#main?tab=Files")
            await page.get_by_role("button", name="zzz").click()
            await expect(page.locator(".origin")).to_have_text(
                ["t4 @17", "import @0", "t1 @5", "t2 @9", "shell merged"]
            )
            await expect(page.locator(".blame")).to_be_in_viewport(ratio=1)
            await page.keyboard.press("k")
            await expect(page.locator(".blame pre")).to_have_text(["third", "kept", "first", "second"])
            await expect(page.locator(".entry[aria-current]")).to_be_in_viewport()
            await press(page, "← Earlier version")
            await expect(page.locator(".blame pre")).to_have_text(["start kept", "first", "second"])
            await press(page, "t1 @5")
            await shows(page, "#heading", "Turn 1")


async def test_a_search_lands_on_the_word_and_an_address_keeps_the_view_or_says_what_is_wrong(project):
    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#main?tab=Compare")
            await page.get_by_label("Compare with").select_option("side")
            await page.reload()
            await expect(page.get_by_label("Compare with")).to_have_value("side")

            await page.keyboard.press("/")
            await page.keyboard.type("needle")
            await page.locator("#results .step", has_text="shell.outcome").click()
            await expect(page.locator("#pane > pre").nth(1)).to_contain_text("54320\nNeedle\n54322")
            await expect(page.locator("#pane mark").last).to_be_in_viewport()
            await page.keyboard.press("2")
            await page.keyboard.press("/")
            await page.keyboard.type("first, a LINE\n")  # Enter comes before the results do.
            await expect(page.locator("#pane mark")).to_have_text(["First, a line"])
            await shows(page, "#heading", "model.outcome")

            for ref, message in (
                ("main@9999", "the steps of main run from 0 to 21"),
                ("main@t9", "main has 5 turns"),
                ("100%", "no branch or commit '100%'"),
            ):
                await page.goto("about:blank")
                await page.goto(f"{link}#{ref}")
                await shows(page, "#notice", message)
                await shows(page, "#branch h2", "main")


async def test_it_recovers_from_a_lost_connection(project):
    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#main")
            await shows(page, "#heading", "merge")
            await page.route("**/api/**", lambda route: route.abort())
            await page.locator("#names a", has_text="early").click()
            await shows(page, "#pane", "cannot be reached")
            await page.unroute("**/api/**")
            await expect(page.locator(".row .label")).to_have_text(["import", "task", "t1"])
            await shows(page, "#pane", "First, a line.")
            await expect(page.locator("#notice")).to_be_empty()


async def test_an_export_has_turns_and_net_diffs_and_a_phone_has_every_button(project, tmp_path):
    cli(project, "export", "main", "--format", "html", "-o", tmp_path / "page.html")
    async with chromium() as page:
        with ui(project) as link:
            seen = []
            for address in ((tmp_path / "page.html").as_uri(), link):
                await page.goto(f"{address}#main@t2")
                await shows(page, "#pane", "READMEdeleted")
                await page.keyboard.press("3")
                await shows(page, "#pane", "+first\n+second")
                seen.append(await page.inner_text("#pane"))
            assert seen[0] == seen[1]

            await page.set_viewport_size({"width": 360, "height": 740})
            for tab in ("Turn", "Conversation", "Changes", "Files", "Compare"):
                await page.get_by_role("tab", name=tab).click()
                await expect(page.locator("#pane")).not_to_have_attribute("aria-busy", "true")
                assert await page.evaluate("document.documentElement.scrollWidth") == 360, tab
            await expect(page.get_by_role("button", name="Apply…")).to_be_in_viewport(ratio=1)
            await press(page, "Apply…")
            await expect(page.get_by_role("button", name="Apply", exact=True)).to_be_in_viewport(ratio=1)


@pytest.mark.usefixtures("owners")
async def test_evaluations_are_compared_side_by_side(project, rootfs, tmp_path):
    check = "test -e made; echo $((!$?)) > /logs/verifier/reward.txt"
    make_task(tmp_path / "tasks" / "hard", test=check, solve="touch made")
    make_task(tmp_path / "tasks" / "easy", test="echo 1 > /logs/verifier/reward.txt", solve="true")
    for agent in ("nop", "oracle"):
        await evaluate(HarborSuite(tmp_path / "tasks", image=rootfs), agent, path=project, name=f"by/{agent}")
    async with chromium() as page:
        with ui(project) as link:
            await page.goto(f"{link}#by/nop/hard/1?tab=Evaluations")
            await shows(page, "#pane", "Right less left: +0.500")
            await shows(page, "table", "Mean reward0.5001.000")
            await expect(page.locator("tr.differs")).to_have_text(["hard01"])
            await page.locator("tr.differs a").last.click()
            await shows(page, "#branch h2", "by/oracle/hard/1")
