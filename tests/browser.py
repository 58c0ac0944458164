"""`shepherd ui` as a process, and real headless Chromium."""

import shutil
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager

from helpers import SHEPHERD
from playwright.async_api import async_playwright, expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
expect.set_options(timeout=60_000)


async def shows(page, selector, text):
    """Playwright fails at once if a single text meets several elements, as it may before the page has changed."""
    await expect(page.locator(selector)).to_have_count(1)
    await expect(page.locator(selector)).to_contain_text([text])


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).first.click()


async def confirm(page, verb):
    await page.locator("dialog").get_by_role("button", name=verb, exact=True).click()
    await expect(page.locator("dialog")).to_be_hidden()


@contextmanager
def ui(directory, command=SHEPHERD, **options):
    """Gives the link."""
    with subprocess.Popen(
        [*command, "ui"], cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    ) as server:
        try:
            link = server.stdout.readline().strip()
            assert link, server.stderr.read()
            yield link
        finally:
            server.send_signal(signal.SIGINT)
            said = server.communicate()[1]
    assert server.returncode == 0 and "Traceback" not in said, said


@asynccontextmanager
async def chromium():
    """A laptop's window. An error in the page, or a request to anywhere but loopback, fails the test."""
    problems = []
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=CHROMIUM)
        page = await browser.new_page(viewport={"width": 1366, "height": 768})
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda message: "Content Security" in message.text and problems.append(message.text)
        )
        page.on(
            "request",
            lambda sent: sent.url.startswith(("http://127.0.0.1:", "file:")) or problems.append(sent.url),
        )
        yield page
        await browser.close()
    assert not problems, problems
