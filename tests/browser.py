"""Fixtures and helpers that test pages in an offline Chromium."""

import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# The viewer must work where there is no WebGL, as on many remote desktops.
NO_GPU_FLAGS = ["--disable-gpu", "--disable-software-rasterizer"]
HTML_INJECTION = "</script><img src=x onerror=boom()>"


@pytest.fixture(scope="module")
def browser():
    if not BROWSER_PATH and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH, args=[*OFFLINE_FLAGS, *NO_GPU_FLAGS])


@pytest.fixture
def open_page(browser):
    """Yield `open_page(path)`. The test fails on a script error, or if a page requests a missing file."""
    errors = []
    with browser.new_context(offline=True, viewport={"width": 1000, "height": 700}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("requestfailed", lambda request: errors.append(request.url))

        def load_page(path):
            assert Path(path).stat().st_size < 15e6
            page.goto(Path(path).as_uri())
            page.wait_for_function("[...document.images].slice(0, 4).every(image => image.naturalWidth > 0)")
            return wait_until_idle(page)

        yield load_page
    assert not errors


def wait_until_idle(page):
    page.wait_for_function("document.readyState == 'complete' && !document.querySelector('[aria-busy=true]')")
    return page


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


def read_pane_pixels(page, pane=0):
    """Return the RGB pixels (row, column, 3) of the viewer's pane with the index `pane`."""
    script = """canvas => {
        const data = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
        return [canvas.width, new TextDecoder("utf-16").decode(Uint16Array.from(data, byte => byte + 256))];
    }"""
    width, text = wait_until_idle(page).locator(".pane canvas").nth(pane).evaluate(script)
    return (np.frombuffer(text.encode("utf-16-le"), np.uint16).astype(int) - 256).reshape(-1, width, 4)[..., :3]


def read_table_cells(page, table):
    """Return the first line of each cell, for each body row of the selector `table`."""
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim().split('\\n')[0]))"
    return page.locator(f"{table} tbody tr").evaluate_all(script)


def assert_well_formatted(page):
    """Assert correct plurals, signs, spaces and decimals, that each named file is a link, and that links resolve."""
    page.locator("details").evaluate_all("all => all.forEach(one => { one.open = true })")
    text = page.locator("body").inner_text()
    error_pattern = (
        r"(?<![\d.,])1 (people|scans|pairs|ages|regions|ratings|steps)|\(s\)|-0\.0+(?!\d)|\bnan\b|\bNone\b(?! of)"
    )
    assert not re.findall(error_pattern, text)
    assert not re.findall(r"[a-z)]\.[A-Z][a-z]+ ", text)
    for code in page.locator("code:not(#flags)").all_inner_texts():
        assert not re.fullmatch(r"[\w/]+(/|\.(csv|json|gif|png|html|nii\.gz))", code)
    for link in page.locator("a").evaluate_all("links => links.map(link => link.href)"):
        assert Path(url2pathname(urlparse(link).path)).exists(), link
    for index in range(page.locator("table").count()):
        rows = read_table_cells(page, f"table >> nth={index} >>")
        for column in list(zip(*rows, strict=False))[1:]:
            numbers = [match for cell in column if (match := re.match(r"[+-]?[\d,]+(\.\d+)?(?![\d.]|\w)", cell))]
            assert len({len(match[1] or "") for match in numbers}) <= 1, column
