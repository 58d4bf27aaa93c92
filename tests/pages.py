"""Opens a page in a browser, and reads it as a person would."""

import numpy as np
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_WATCH = "<script>errors = []; onerror = (message) => errors.push(message)</script>"
_PIXELS = """
const [canvas, rows, columns] = arguments, context = canvas.getContext("2d");
return Array.from({ length: rows }, (_, i) => Array.from({ length: columns }, (_, j) => [
  ...context.getImageData(
    (j + 0.5) * canvas.width / columns, (i + 0.5) * canvas.height / rows, 1, 1).data]));
"""


class Page:
    """It lies in a frame, which can be narrower than a browser's window."""

    def __init__(self, browser, folder, html, width=1280):
        self.browser = browser
        (folder / "page.html").write_text(html.replace("<style>", f"{_WATCH}<style>", 1), "utf-8")
        frame = f'<iframe src="page.html" width="{width}" height="760" style="border:0"></iframe>'
        (folder / "frame.html").write_text(frame)
        browser.get((folder / "frame.html").as_uri())
        browser.switch_to.frame(0)
        if "<script" in html:
            WebDriverWait(browser, 120).until(lambda _: self.all("[data-ready]") or self.errors)
        assert not self.errors

    @property
    def errors(self):
        return self.run("return errors.concat(performance.getEntriesByType('resource'))")

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return self.all(selector)[0]

    def text(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((x) => x.innerText)"
        return self.run(script, selector)

    def rows(self, selector):
        """A table's, by their first cells."""
        rows = (row.split("\t") for row in self.text(f"{selector} tr"))
        return {name.strip(): [cell.strip() for cell in cells] for name, *cells in rows}

    def box(self, element):
        return self.run("return arguments[0].getBoundingClientRect().toJSON()", element)

    def pixels(self, canvas, rows, columns):
        return np.array(self.run(_PIXELS, canvas, rows, columns))

    def pointing(self, element, down=0.5, across=0.5):
        """At that share of its height and width."""
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        offset = (across - 0.5) * element.size["width"], (down - 0.5) * element.size["height"]
        chain = webdriver.ActionChains(self.browser, duration=0)
        return chain.move_to_element_with_offset(element, *offset)
