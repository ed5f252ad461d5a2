"""The console's map of every GPU, in real Chromium."""

import shutil
import statistics

from playwright.sync_api import CDPSession, Page, sync_playwright

from promlake.common.units import MINUTE_MS, format_time
from promlake.server.demo.fleet import Fleet

from .bench import Bench, WrongAnswerError
from .contenders import Contender, Promlake
from .feeding import preload, start_before_now
from .peers import MissingPeerError
from .results import figure

_METRICS = "DCGM_FI_DEV_(GPU_UTIL|GPU_TEMP|POWER_USAGE|XID_ERRORS)|DCGM_FI_PROF_GR_.*|kube_pod_(owner|info)"
_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
_LOADS = 5
_ROUNDS_OF_REDRAWS = 5
# From the click to the end of the frame with the new map, the request's part of that, and its bytes.
_REFRESH = """async () => {
    const refresh = [...document.querySelectorAll("button")].find((node) => node.textContent === "Refresh");
    performance.clearResourceTimings();
    const start = performance.now();
    refresh.click();
    await new Promise((done) => {
        const busy = document.querySelector("[aria-busy=true]");
        const observer = new MutationObserver(() => (observer.disconnect(), done()));
        observer.observe(busy, { attributeFilter: ["aria-busy"] });
    });
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const [request] = performance.getEntriesByType("resource");
    return [performance.now() - start, request.responseEnd - request.requestStart, request.encodedBodySize];
}"""


def run(bench: Bench) -> None:
    nodes = bench.sized("nodes", 16, 1000, 7500)
    if (chromium := shutil.which("chromium")) is None:
        raise MissingPeerError("chromium was not found: put it on PATH")

    def measure(server: Contender) -> None:
        server.start()
        fleet = Fleet(nodes, start_before_now(2 * MINUTE_MS), metrics=_METRICS)
        preload(bench, server, fleet, fleet.start_ms + MINUTE_MS)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium, args=_FLAGS).new_page()
            page.set_default_timeout(120_000)
            page.goto(f"{server.url}/#/fleet?by=job&end={format_time(fleet.now_ms)[:16]}")
            if (shown := page.locator(".counts b").inner_text()) != f"{8 * nodes:,} GPUs":
                raise WrongAnswerError(f"the map has {shown}")
            _measure(bench, page)

    bench.measure(measure, only=[Promlake])


def _measure(bench: Bench, page: Page) -> None:
    loads = [page.evaluate(_REFRESH) for _ in range(_LOADS)]
    drawn_ms, served_ms, size_bytes = map(statistics.median, zip(*loads, strict=True))
    bench.record(figure("The server's reply", "s"), served_ms / 1000)
    bench.record(figure("Until drawn, over that", "times", 1.5), drawn_ms / served_ms)
    bench.record(figure("The reply, compressed", "bytes", 1e6), size_bytes)
    session = page.context.new_cdp_session(page)
    heaps = [_heap_bytes_after_redraws(page, session) for _ in range(_ROUNDS_OF_REDRAWS)]
    bench.record(figure("The page's heap", "bytes"), heaps[0])
    bench.record(figure("After 20 more redraws, over that", "times", 1.05), heaps[-1] / heaps[0])


def _heap_bytes_after_redraws(page: Page, session: CDPSession) -> int:
    for colour in ("Temperature", "Power", "Faults", "Utilisation"):
        page.get_by_role("button", name=colour, exact=True).click()
    page.evaluate(_REFRESH)
    session.send("HeapProfiler.collectGarbage")
    usage = session.send("Runtime.getHeapUsage")
    # Typed arrays, and the page's elements, are apart from the rest.
    return int(usage["usedSize"] + usage["backingStorageSize"] + usage["embedderHeapUsedSize"])
