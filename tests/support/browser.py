"""Headless browsers, with no network."""

import os
import shutil
from contextlib import contextmanager, suppress

import pytest

from tests.support.parts import need_programs
from tests.support.project import wait_for

_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@contextmanager
def chromium():
    need_programs("chromium", "chromedriver")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in [*_FLAGS.split(), "window-size=1400,1000", "host-resolver-rules=MAP * ~NOTFOUND"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.implicitly_wait(60)
        yield browser


@contextmanager
def firefox(keeps_pages=True):
    """If it does not keep pages, Back loads one anew and fills its controls in."""
    need_programs("firefox-esr", "geckodriver")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("browser.sessionhistory.max_total_viewers", 4 * keeps_pages)
    with webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver"))) as browser:
        browser.implicitly_wait(60)
        browser.set_window_size(1400, 1000)
        yield browser


class Page:
    """A report that is open in a browser."""

    def __init__(self, browser, file):
        self.browser = browser
        browser.get(file.as_uri())

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression):
        """Of each element `e` that is not hidden."""
        shown = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.run(f"return {shown}.map(e => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def column(self, name):
        return self.texts(f"#runs td:nth-child({self.texts('#runs th').index(name) + 1}) span")

    def figure(self, title):
        """Scrolled into view, and drawn."""
        figure = self.browser.find_element("xpath", f"//figure[figcaption/span[.='{title}']]")
        self.run("arguments[0].scrollIntoView({block: 'center'})", figure)
        self.browser.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(arguments[0])))"
        )
        figure.find_element("css selector", ".main-svg")
        return figure

    def chart(self, title, part="data"):
        return self.run(f"return arguments[0].querySelector('.chart').{part}", self.figure(title))

    def click(self, element):
        """By script, which also reaches a button that shows only under the pointer."""
        self.run("arguments[0].click()", element)

    def toggle(self, run):
        self.click(self.browser.find_element("xpath", f"//ul[@id='legend']//span[.='{run}']"))

    def colour(self, run):
        return self.each(f'#runs tr[data-run="{run}"] path', "e.getAttribute('stroke')")[0]

    def choose(self, selector, value):
        from selenium.webdriver.support.select import Select

        Select(self.find(selector)).select_by_value(value)

    def slide(self, selector, value):
        self.run(
            "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))",
            self.find(selector),
            value,
        )

    def zoom(self, title):
        from selenium.webdriver import ActionChains

        area = self.figure(title).find_element("css selector", ".nsewdrag")
        ActionChains(self.browser).click_and_hold(area).move_by_offset(30, 20).move_by_offset(
            30, 20
        ).release().perform()
        wait_for(lambda: "zoom" in self.browser.current_url, "the zoom")

    def point_at(self, element, right=0, down=0):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser, duration=0).move_to_element_with_offset(element, right, down).perform()

    def press(self, *keys):
        """As on a keyboard: they go to whatever has the focus."""
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(*keys).perform()

    def wait_for(self, condition, what):
        """On a page that may be loading itself again."""
        from selenium.common import WebDriverException

        def holds():
            with suppress(WebDriverException):
                return condition()

        return wait_for(holds, what)
