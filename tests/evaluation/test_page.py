"""The HTML report in Chromium. CI must have the browser and its driver."""

import os
import shutil

import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.select import Select

from valid_ext.evaluation import Comparison, Report
from valid_ext.evaluation.benchmarks.chair import Chair
from valid_ext.evaluation.benchmarks.mentions import Vocabulary
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Question, Replies

MARKUP = """"'></script><img src=x onerror="document.title='ran'"> {{ 7*7 }} $x^$"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    folder = tmp_path_factory.mktemp("page")
    photos = [folder / f"{width}.png" for width in (30, 800, 50)]
    for path in photos[:2]:
        Image.new("RGB", (int(path.stem), 20), "teal").save(path)

    def compare(suite, texts):
        return Comparison.of(suite, {name: [Replies(each)] for name, each in texts.items()}, "plain")

    asked = [Question(i, f"{i}{MARKUP}", MARKUP, True, photo=path) for i, path in enumerate(photos)]
    replies = {"plain": ["No", "Yes", "Yes"], MARKUP: [f"Yes {MARKUP}", "Yes.", "Yes"], "c": ["No"] * 3}
    described = [Question(1, "1", "Describe.", frozenset({"dog"}), photo=photos[0])]
    chair = Chair("coco", described, Vocabulary({"dog": "dog", "cat": "cat"}), False)
    captions = {"plain": [f"İ: two Cats {MARKUP} and a dog"], "other": ["A dog"]}
    Report([compare(Pope(MARKUP, asked), replies), compare(chair, captions)]).save(folder / "report.html")
    for path in photos[:2]:
        path.unlink()

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get((folder / "report.html").as_uri())
        yield browser


def texts(page, selector):
    return [
        element.text for element in page.find_elements("css selector", selector) if element.is_displayed()
    ]


def test_it_loads_alone_with_its_charts_and_photos(page):
    def widths(selector):
        return [image.get_property("naturalWidth") for image in page.find_elements("css selector", selector)]

    assert widths("article img") == [30, 400, 30]
    assert [width > 500 for width in widths(".chart img")] == [True] * 4
    assert "The photo is missing" in texts(page, "#part-1 article")[2]
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.get_log("browser") == []


def test_the_users_text_is_text(page):
    assert page.title == "Decoding methods compared"
    assert texts(page, "#part-1 h2") == [f"{MARKUP}: 3 questions about 3 photos"]
    assert texts(page, "#part-1 td.name") == ["plain", MARKUP, "c"]
    assert texts(page, "#part-1 .question b") == [MARKUP] * 3
    assert texts(page, "#part-1 .reply")[:2] == ["No", f"Yes {MARKUP}"]


def test_invented_objects_are_marked(page):
    assert texts(page, "#part-2 .reply") == [f"İ: two Cats {MARKUP} and a dog", "A dog"]
    assert (texts(page, ".reply mark"), texts(page, ".reply .present")) == (["Cats"], ["dog", "dog"])


def test_the_filters_choose_a_method_and_a_kind_of_change(page):
    method, kind = map(Select, page.find_elements("css selector", "#part-1 select"))
    assert texts(page, "#part-1 .kind") == ["fixed", "broken", "broken"]
    method.select_by_visible_text("c")
    assert (texts(page, "#part-1 .reply"), texts(page, "output")) == (
        ["Yes", "No"] * 2,
        ["2 shown", "1 shown"],
    )
    kind.select_by_visible_text("fixed")
    assert texts(page, "#part-1 article") == []
    for each in (method, kind):
        each.select_by_visible_text("all")


def test_it_fits_a_narrow_window(page):
    page.set_window_size(500, 800)
    assert page.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")
