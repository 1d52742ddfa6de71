"""Every relative link in the manual leads to a file, and every #anchor to a heading in it."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_in(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


def test_every_link_resolves():
    links = [(page, it) for page in PAGES for it in re.findall(r"\]\(([^)\s]+)\)", prose_of(page))]
    assert links
    broken = [
        f"{page.name}: {link}"
        for page, link in links
        if "://" not in link and not resolves(page, link)
    ]
    assert broken == []
