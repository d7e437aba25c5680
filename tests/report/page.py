"""Opens an HTML report in headless Chromium with no network, in both themes and at two widths.

Usage: page.py REPORT.html [--shows TEXT]... [--screenshots FOLDER]
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

PLOTS = ["Sensitivity", "Drift by layer", "Expert load", "Drift by position", "Needles"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
# WCAG's least contrast for body text.
READABLE = 4.5


def luminance(page: Page, selector: str, style: str) -> float:
    colour = page.locator(selector).first.evaluate("(node, style) => getComputedStyle(node)[style]", style)
    channels = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def check(browser: Browser, a: argparse.Namespace, dark: bool) -> None:
    address, problems = a.report.resolve().as_uri(), []
    page = browser.new_page(offline=True, color_scheme="dark" if dark else "light")
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda request: problems.append(request.url) if request.url != address else None)
    page.set_viewport_size({"width": 1200, "height": 1120})
    page.goto(address)
    assert not problems, problems
    assert page.locator("script, img, iframe, link, a, u").count() == 0, "text became markup"
    text = page.inner_text("body")
    assert all(shown in text for shown in a.shows), text

    for title in PLOTS:
        panel = page.locator(".plots section", has=page.get_by_role("heading", name=title, exact=True))
        assert panel.locator("circle, rect, td").first.is_visible(), title
    background = luminance(page, "section", "backgroundColor")
    assert (background < 0.5) == dark
    for selector, style in [("td", "color"), (".note", "color"), ("svg text", "fill"), (".series-1", "color")]:
        low, high = sorted([background, luminance(page, selector, style)])
        assert (high + 0.05) / (low + 0.05) >= READABLE, selector
    if a.screenshots:
        page.screenshot(path=a.screenshots / f"report-{'dark' if dark else 'light'}.png")
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400, "the page is wider than a phone"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", type=Path)
    parser.add_argument("--shows", action="append", default=[], help="text that the page must show")
    parser.add_argument("--screenshots", type=Path)
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for is_dark in (False, True):
            check(chromium, arguments, is_dark)
