import pytest

from tests.support.requirements import require_program


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=flags)


@pytest.fixture
def open_page(browser):
    """The test fails if a page throws, breaks its content security policy, or calls another host."""
    contexts, problems = [], []

    def open_at(server, link="", **options):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        page.on("request", lambda request: server.url in request.url or problems.append(request.url))
        page.goto(f"{server.url}/{link}")
        return page

    yield open_at
    for context in contexts:
        context.close()
    assert problems == []
