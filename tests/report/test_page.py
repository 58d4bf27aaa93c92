"""The plan's page, in each browser."""

import re

import numpy as np
import pytest
from pages import Page
from partition.models import deepface, digits, distbelief_image
from scipy import sparse
from selenium.webdriver import Keys

import partition as pt
from partition.report import plan_page

pytestmark = pytest.mark.browser

SQUARE = pt.sequential((12, 12, 1), pt.Local(1, 3, name="a"), pt.Local(1, 3), pt.Dense(1))
LINE = pt.sequential((400, 1), pt.Local(500, 1, name="a"), pt.Local(1, 3), pt.Dense(1, name="z"))
RING = sparse.csr_array(np.roll(np.eye(60), 1, 0) + np.eye(60) + np.roll(np.eye(60), -1, 0))
BLACK = [0, 0, 0, 255]


@pytest.fixture
def show(browser, tmp_path):
    pages = []

    def show(plan, name="", **options):
        pages.append(Page(browser, tmp_path, plan_page(plan, name), **options))
        return pages[-1]

    yield show
    assert not pages[-1].errors


@pytest.fixture(scope="module")
def face():
    return pt.plan(deepface.model, 12, 128, hardware="h100")


@pytest.mark.parametrize("width", [1280, 390])
def test_the_first_screen_says_that_it_does_not_fit_and_what_would(show, width):
    plan = pt.plan(distbelief_image.model, 4, 32, hardware="tpu-v5e,memory=3e9")
    page = show(plan, "distbelief_image", width=width)
    assert page.text("h1") == ["distbelief_image"]
    assert "4 devices (tpu-v5e,memory=3e+09), batch size 32" in page.text("#headline")[0]
    assert page.text("#verdict dt") == ["Does not fit", "Speed", "Advice"]
    memory, speed, _ = page.text("#verdict dd")
    assert "8 devices would do" in memory and "limited by memory bandwidth" in speed
    assert page.box(page.one("#verdict"))["bottom"] < 660
    assert "Every device holds the same amount of memory" in page.text("#room")[0]


def test_a_click_shows_a_devices_part_and_its_halo(show):
    plan = pt.plan(SQUARE, 4, 1)
    page, owners = show(plan), plan.owners("a")[..., 0]
    page.pointing(canvas := page.one("canvas.map"), 0.8, 0.2).click().perform()
    assert page.text("#status")[0].startswith(f"Device {owners[9, 2]},")
    assert page.text("figure output")[0] == "owns 36 sites, fetches 13"
    pixels = page.pixels(canvas, 12, 12)
    part, reach = owners == owners[9, 2], np.zeros((12, 12), bool)
    reach[5:, :7] = True
    np.testing.assert_array_equal(pixels[..., 3] == 255, reach)
    np.testing.assert_array_equal((pixels == BLACK).all(-1), reach & ~part)


def test_a_choice_stays_until_another_is_made(show):
    plan = pt.plan(SQUARE, 4, 1)
    page, chosen = show(plan), plan.owners("a")[9, 2, 0]
    canvas, box = page.one("canvas.map"), page.one("#device")
    page.pointing(canvas, 0.8, 0.2).click().perform()
    for element in (canvas, page.one("#traffic"), page.one("h1")):
        page.pointing(element, 0.2, 0.8).perform()
    swipe = "arguments[0].dispatchEvent(new PointerEvent(arguments[1], {pointerType: 'touch'}))"
    for event in ("pointerdown", "pointermove", "pointercancel", "pointerleave"):
        page.run(swipe, canvas, event)
    assert box.get_property("value") == str(chosen)
    assert page.text("#status")[0].startswith(f"Device {chosen},")
    page.one("#clear").click()
    assert (box.get_property("value"), page.text("figure output")[0]) == ("", "")
    box.send_keys("999")
    assert page.text("#status") == ["There is no device 999; give a number from 0 to 3."]


def test_a_device_lists_its_peers_and_its_bytes_by_layer(show):
    page = show(pt.plan(LINE, 4, 10))
    page.one("#device").send_keys("1")
    # A site one way, and a gradient for the other way's. Then a sum of 10 outputs.
    assert page.rows("#peers") == {
        "peer": ["host", "to it", "from it"],
        "device 0": ["0", "40.0 kB", "40.0 kB"],
        "device 2": ["1", "40.0 kB", "40.0 kB"],
        "all, in sums etc.": ["", "40 bytes", "40 bytes"],
        "total": ["", "80.0 kB", "80.0 kB"],
    }
    assert [*page.rows("#received").items()][1:] == [
        ("a", ["80.0 kB", "-"]),
        ("z", ["-", "40 bytes"]),
    ]


def test_the_matrix_has_numbers_and_answers_the_pointer_and_the_keyboard(show):
    page = show(pt.plan(LINE, 4, 10))
    assert page.text("#sources span") == page.text("#targets span") == [*"0123"]
    matrix, label = page.one("#traffic"), page.box(page.all("#targets span")[2])
    area = page.box(matrix)
    assert int(4 * (label["x"] - area["x"]) / area["width"]) == 2
    page.pointing(matrix, 0.375, 0.625).perform()
    assert page.text("#pair") == ["device 1 → device 2: 40.0 kB"]
    page.pointing(page.one("h1")).perform()
    matrix.send_keys(*[Keys.UP, Keys.LEFT] * 4, Keys.DOWN, Keys.DOWN, Keys.RIGHT, Keys.ENTER)
    assert page.text("#pair") == ["device 2 → device 1: 40.0 kB"]
    assert page.one("#device").get_property("value") == "2"


def test_halo_has_one_meaning_and_the_slowest_layer_is_marked(show, face):
    page = show(face)
    layers = page.rows("#layers")
    halo = layers["layer"].index("halo")
    assert layers["f8"][halo] == "-" and layers["f8"][halo + 1].startswith("sums ")
    for name, caption in zip(page.text("figcaption b"), page.text("figcaption"), strict=True):
        assert caption.endswith("no halo" if layers[name][halo] == "-" else layers[name][halo])
    slowest = max(face.summary()["layers"], key=lambda layer: layer["step_seconds"])
    assert page.text("#time .marked th") == [slowest["name"]]
    widths = [page.box(piece)["width"] for piece in page.all("#time .marked i")]
    shares = [seconds / slowest["step_seconds"] for seconds in slowest["seconds"].values()]
    assert np.divide(widths, sum(widths)) == pytest.approx(shares, abs=0.01)


def test_the_advice_and_its_table_agree(show):
    page = show(pt.plan(digits.model, 2, 32))
    assert page.text("#verdict dd")[2].startswith("Use only 1 device")
    assert page.text("#use .marked th") == ["1 × 1", "Sync"]
    plan = pt.plan(digits.model, 12, 32, hardware="h100")
    alone = [point["parts_only"]["speedup"] for point in plan.advice()["curve"]]
    slower = re.search(r"12 would be (\d+)% slower", show(plan).text("#verdict dd")[2])
    assert int(slower[1]) == round(100 * (1 - alone[-1] / max(alone)))


@pytest.mark.parametrize(
    ("shape", "layer", "note"),
    [
        ((60, 1), pt.Local(1, 3), "a line"),
        ((4, 6, 6, 1), pt.Local(1, 3), "slices 0, 1, 2, 3"),
        ((60, 1), pt.Sparse(1, RING), "a graph"),
        ((1, 1, 1), pt.Local(6, 1), "3 groups of features"),
    ],
)
def test_every_kind_of_map_shows_every_device(show, shape, layer, note):
    page = show(pt.plan(pt.sequential(shape, layer, layer), 3, 1))
    assert note in page.text("figcaption")[1]
    pixels = page.pixels(page.all("canvas.map")[1], 60, 60).reshape(-1, 4)
    colours, counts = np.unique(pixels[pixels[:, 3] == 255], axis=0, return_counts=True)
    assert len(colours[counts > 5]) == 3


def test_a_ring_is_drawn_as_a_ring(show):
    page = show(pt.plan(pt.sequential((60, 1), *[pt.Sparse(1, RING)] * 2), 3, 1))
    painted = np.argwhere(page.pixels(page.one("canvas.map"), 80, 80)[..., 3] > 0)
    radii = np.linalg.norm(painted - 39.5, axis=1)
    assert 30 < radii.min() < radii.max() < 42


def test_a_long_lines_halo_is_easy_to_see(show):
    page = show(pt.plan(pt.sequential((100_000, 1), *[pt.Local(1, 3)] * 2), 4, 1), width=390)
    page.one("#device").send_keys("1")
    canvas = page.one("canvas.map")
    black = (page.pixels(canvas, 3, 640) == BLACK).all((0, 2))
    assert black[[160, 320]].all() and black.sum() * canvas.size["width"] / 640 >= 6


def test_on_a_phone_tables_keep_their_first_column(show, face):
    page = show(face, width=390)
    page.one("#device").send_keys("5")
    assert page.run("return document.body.scrollWidth <= document.body.clientWidth")
    for section in ("#use", "#time", "#layers"):
        assert (
            page.run(
                "return arguments[0].scrollLeft += 60, arguments[0].scrollLeft",
                wide := page.one(f"{section} .wide"),
            )
            > 0
        )
        first = page.box(page.one(f"{section} tr + tr th"))
        assert first["left"] == pytest.approx(page.box(wide)["left"], abs=1)


def test_in_the_dark_the_page_is_dark_and_a_halo_white(dark_browser, tmp_path):
    page = Page(dark_browser, tmp_path, plan_page(pt.plan(SQUARE, 4, 1)))
    page.one("#device").send_keys("0")
    paper = page.one("body").value_of_css_property("background-color")
    assert int(re.search(r"\d+", paper)[0]) < 40
    assert (page.pixels(page.one("canvas.map"), 12, 12) == 255).all(-1).sum() == 13


def test_names_are_text(show):
    names = "</script><script>document.title=1</script>", "[bold] $style &amp; <!-- é"
    model = pt.sequential((9, 1), *(pt.Local(1, 3, name=name) for name in names))
    page = show(pt.plan(model, 2, 1), names[0])
    page.one("#device").send_keys("0")
    assert page.text("figcaption b") == page.text("#layers tr + tr th") == [*names]
    assert page.text("h1")[0] == page.text("#received tr + tr th")[0] == names[0]
    assert len(page.all("script")) == 3  # with the tests' own


def test_thousands_of_devices(show, tmp_path):
    model = pt.sequential((256, 256, 1), *[pt.Local(1, 3)] * 2, pt.Dense(1))
    page = show(pt.plan(model, 4096, 1, hardware="h100"))
    assert (tmp_path / "page.html").stat().st_size < 5e6
    page.one("#device").send_keys("4095")
    assert page.text("#status") == ["Device 4095, on host 511."]
    assert page.text("figure output")[0].startswith("owns 16 sites, fetches ")
    assert len(page.rows("#peers")) >= 6
