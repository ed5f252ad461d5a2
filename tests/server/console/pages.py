from datetime import UTC, datetime
from urllib.parse import urlencode

MARKUP = '<img src=x onerror="throw 1">'


def link(page, **state):
    return f"#/{page}?{urlencode(state)}"


def minute_of(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M")


def cut_off(page):
    """The text of whatever reaches past the screen's edge."""
    return page.evaluate(
        """() => [...document.querySelectorAll("body *")]
            .filter((node) => node.getBoundingClientRect().right > innerWidth)
            .map((node) => node.textContent.slice(0, 50))"""
    )
