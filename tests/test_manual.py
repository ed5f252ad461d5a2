"""The manual stays short, and its links lead somewhere."""

import re

import pytest

from tests.support.requirements import CHECKOUT

MAX_WORDS = 22_000
MANUAL = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", [*MANUAL, CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    assert [link for link in links if "://" not in link and not leads_somewhere(link, page)] == []


def test_the_readme_leads_to_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in MANUAL[1:] if f"({page.relative_to(CHECKOUT)})" not in readme] == []


def test_the_manual_is_short():
    words = {page.name: len(page.read_text().split()) for page in MANUAL}
    assert sum(words.values()) <= MAX_WORDS, words
