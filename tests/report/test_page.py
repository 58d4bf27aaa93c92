"""The page, in headless Chromium: `make browser` runs these."""

import os
import shutil

import numpy as np
import pytest
from scipy import sparse
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import partition as pt
from partition.report import runs_page
from partition.storage import SavedRun

pytestmark = pytest.mark.browser

PIXELS = """
const [canvas, rows, columns] = arguments, context = canvas.getContext("2d");
return Array.from({ length: rows }, (_, i) => Array.from({ length: columns }, (_, j) => [
  ...context.getImageData(
    (j + 0.5) * canvas.width / columns, (i + 0.5) * canvas.height / rows, 1, 1).data]));
"""


@pytest.fixture(scope="module")
def browser():
    program, driver = map(shutil.which, ("chromium", "chromedriver"))
    assert program and driver, "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["--headless", "--window-size=1400,1400", "--disable-dev-shm-usage"]
    # No name resolves, so the browser's own services reach nothing either.
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost", "--no-proxy-server"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_page_load_timeout(120)
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(plan):
        plan.save_html(tmp_path / "plan.html")
        browser.get((tmp_path / "plan.html").as_uri())
        WebDriverWait(browser, 120).until(lambda b: b.find_elements("css selector", "[data-ready]"))
        return browser.find_elements("css selector", "canvas.map")

    yield show
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def point(browser, canvas, down, across):
    """At that share of the canvas's height and width."""
    offset = (across - 0.5) * canvas.size["width"], (down - 0.5) * canvas.size["height"]
    webdriver.ActionChains(browser).move_to_element_with_offset(canvas, *offset).perform()


def text(browser, selector):
    return [found.text for found in browser.find_elements("css selector", selector)]


def test_pointing_at_a_device_shows_its_part_and_its_halo(browser, show):
    model = pt.sequential((12, 12, 1), pt.Local(1, 3, name="a"), pt.Local(1, 3), pt.Dense(1))
    plan = pt.plan(model, 4, 1)
    canvas = show(plan)[0]
    owners = plan.owners("a")[..., 0]
    point(browser, canvas, 0.8, 0.2)
    assert text(browser, "#status")[0].startswith(f"Device {owners[9, 2]},")
    assert text(browser, "figure output")[0] == "part 36, halo 13"
    pixels = np.array(browser.execute_script(PIXELS, canvas, 12, 12))
    part, reach = owners == owners[9, 2], np.zeros((12, 12), bool)
    reach[5:, :7] = True
    np.testing.assert_array_equal(pixels[..., 3] == 255, reach)
    np.testing.assert_array_equal((pixels == [0, 0, 0, 255]).all(-1), reach & ~part)


def test_the_traffic_between_two_devices(browser, show):
    model = pt.sequential((400, 1), pt.Local(500, 1), pt.Local(1, 3), pt.Dense(1))
    show(pt.plan(model, 4, 10))
    traffic = browser.find_element("id", "traffic")
    point(browser, traffic, 0.375, 0.625)  # a site one way, and a gradient for the other way's
    assert text(browser, "#pair") == ["device 1 → device 2: about 40 kB"]
    assert len(text(browser, "#memory, #speedup")) == 2


RING = sparse.csr_array(np.roll(np.eye(60), 1, 0) + np.eye(60) + np.roll(np.eye(60), -1, 0))


@pytest.mark.parametrize(
    ("shape", "layer", "note"),
    [
        ((60, 1), pt.Local(1, 3), "a line"),
        ((4, 6, 6, 1), pt.Local(1, 3), "slices 0, 1, 2, 3"),
        ((60, 1), pt.Sparse(1, RING), "a graph"),
        ((1, 1, 1), pt.Local(6, 1), "3 groups of features"),
    ],
)
def test_every_kind_of_map_shows_every_device(browser, show, shape, layer, note):
    canvas = show(pt.plan(pt.sequential(shape, layer, layer), 3, 1))[1]
    assert note in text(browser, "figcaption")[1]
    pixels = np.reshape(browser.execute_script(PIXELS, canvas, 30, 30), (-1, 4))
    assert len(np.unique(pixels[pixels[:, 3] == 255], axis=0)) == 3


def test_names_are_text(browser, show):
    names = "<script>document.title=1</script>", "[bold] $style &amp; <!-- é"
    show(pt.plan(pt.sequential((9, 1), *(pt.Local(1, 3, name=name) for name in names)), 2, 1))
    assert text(browser, "figcaption b") == text(browser, "td:first-child")[:2] == [*names]
    assert len(text(browser, "script")) == 2


def test_thousands_of_devices(browser, show, tmp_path):
    model = pt.sequential((256, 256, 1), *[pt.Local(1, 3)] * 2, pt.Dense(1))
    show(pt.plan(model, 4096, 1, hardware="h100"))
    assert (tmp_path / "plan.html").stat().st_size < 5e6
    browser.find_element("id", "device").send_keys("4095")
    assert text(browser, "#status")[0].startswith("Device 4095, on host 511.")
    assert text(browser, "figure output")[0].startswith("part 16, halo ")


def test_a_report_shows_names_as_text_and_its_curves_within_their_charts(browser, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    history = [{"epoch": i, "step": i, "seconds": i, "loss": 9.0**-i, name: i} for i in (1, 2, 3)]
    (tmp_path / "r.html").write_text(runs_page([SavedRun(name, history, None)]), "utf-8")
    browser.get((tmp_path / "r.html").as_uri())
    titles = [title.text for title in browser.find_elements("css selector", "h1, h2, img")]
    assert titles == [name, "training loss (log scale)", name]
    for chart in browser.find_elements("tag name", "svg"):
        outer, inner = chart.rect, chart.find_element("tag name", "g").rect
        assert outer["x"] < inner["x"] < inner["x"] + inner["width"] < outer["x"] + outer["width"]
        assert inner["height"] > outer["height"] / 3
