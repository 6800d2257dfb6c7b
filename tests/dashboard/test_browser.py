"""The page in Chromium, mounted under a prefix, against a real worker."""

import contextlib
import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.routing import Mount

from rqlimit.dashboard import create_app
from rqlimit.dashboard.server import Server
from tests.support.servers import wait_until

MARKUP = "<img src=x onerror=alert(1)> &?#/é"
TOKEN = "0123456789abcdef"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


@pytest.fixture
async def visit():
    """`await visit(app)` gives a page. The test fails if the page throws, or breaks its security policy."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("RQLIMIT_REQUIRE_REDIS") == "1" else pytest.skip)(
            "needs chromium on PATH"
        )
    problems = []

    def on_console(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    async with contextlib.AsyncExitStack() as stack:
        playwright = await stack.enter_async_context(async_playwright())
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        stack.push_async_callback(browser.close)

        async def visit(app, **options):
            site = Starlette(routes=[Mount("/ops/jobs", create_app(app, **options))])
            server = stack.enter_context(Server(site, "127.0.0.1", 0))
            page = await browser.new_page()
            page.on("pageerror", problems.append)
            page.on("console", on_console)
            await page.goto(f"{server.url}ops/jobs")
            return page

        yield visit
    assert problems == []


def link(page, name):
    return page.get_by_role("link", name=name, exact=True).first


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


async def test_a_search_that_gives_up_says_so(shop, visit, monkeypatch):
    monkeypatch.setattr("rqlimit.dashboard.api._REQUESTS_FOR_A_PAGE", 1)
    shop.serve.enqueue("a")
    page = await visit(shop.app)
    await link(page, "Jobs").click()
    await expect(page.get_by_text("too many jobs to search")).to_be_visible()
    await expect(page.get_by_text("No job matches")).to_have_count(0)


async def test_an_operator_finds_why_a_job_waits_and_unblocks_it(project, shop, visit):
    holder, waiter = shop.serve.enqueue(MARKUP), shop.serve.enqueue(MARKUP)
    project.worker()
    page = await visit(shop.app)
    await expect(page.get_by_role("img", name="Backlog: queued 1, running 1")).to_be_visible()
    await expect(page.get_by_role("img", name="top key 1, size 1")).to_be_visible()
    await page.get_by_role("img", name="Backlog").hover()
    await expect(page.locator("figcaption b")).to_have_count(2)

    for name in ("default", MARKUP):
        await link(page, name).click()
        await expect(page.get_by_role("heading", level=1)).to_have_text(name)
    await link(page, waiter.id).click()
    await expect(page.get_by_text("of limit 'slots' is full")).to_contain_text(MARKUP)
    await page.get_by_text("Who holds it").click()
    await expect(link(page, holder.id)).to_be_visible()
    await expect(page.locator("main img")).to_have_count(0)

    # By keyboard alone, with the focus kept through an update.
    await page.go_back()
    await button(page, f"Resize key {MARKUP} of slots").focus()
    shop.serve.enqueue(MARKUP)
    await expect(page.get_by_text("2 waiting")).to_be_visible()
    for key in ("Enter", "2", "Enter"):
        await page.keyboard.press(key)
    await expect(page.get_by_role("status")).to_have_text(f"Resized key {MARKUP} of slots.")
    wait_until(lambda: waiter.status() == "running")

    await link(page, "Overview").click()
    await button(page, "Pause slots").click()
    await page.get_by_label("For how long").fill("soon")
    await button(page, "Pause").click()
    await expect(page.get_by_role("alert")).to_contain_text("'soon'")
    await page.get_by_label("For how long").fill(" 5M ")
    await button(page, "Pause").click()
    await expect(page.get_by_text("Limit 'slots' was paused")).to_be_visible()
    await button(page, "Resume slots").click()
    await expect(button(page, "Pause slots")).to_be_visible()
    (limit,) = shop.app.status().limits
    assert (limit.size, limit.paused, limit.keys[0].size) == (1, None, 2)


async def test_an_operator_signs_in_and_retries_one_kind_of_failure(project, shop, visit):
    mendable = [shop.break_.enqueue(MARKUP) for _ in range(3)]
    other = shop.break_.enqueue("disk", "OSError")
    project.worker()
    wait_until(lambda: all(job.status() == "failed" for job in (*mendable, other)))
    page = await visit(shop.app, token=TOKEN)
    await page.get_by_label("Token").fill("wrong")
    await button(page, "Sign in").click()
    await expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
    await page.get_by_label("Token").fill(TOKEN)
    await button(page, "Sign in").click()

    await link(page, "Failures 4").click()
    await link(page, MARKUP).click()
    await expect(page.get_by_text("Traceback (most recent call last)")).to_contain_text(MARKUP)
    await page.go_back()
    project.open("mended")
    await button(page, "Retry ValueError in shop.break").click()
    await button(page, "Retry").click()
    await expect(page.get_by_role("status")).to_have_text("Retried 3 jobs.")
    assert [job.result(30) for job in mendable] == [None] * 3
    assert other.status() == "failed"

    await button(page, "Dark theme").click()
    await page.reload()
    await expect(page.locator("html")).to_have_css("color-scheme", "dark")
    await expect(link(page, "OSError")).to_be_visible()
