"""Headless Chromium and Firefox, in which no name resolves. `make browser` runs their tests."""

import os
import shutil

import pytest


def chromium(dark):
    from selenium import webdriver

    program, driver = map(shutil.which, ("chromium", "chromedriver"))
    assert program and driver, "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["--headless", "--disable-dev-shm-usage", *["--force-dark-mode"] * dark]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost", "--no-proxy-server"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def firefox(dark):
    from selenium import webdriver

    program = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = shutil.which("geckodriver")
    assert program and driver, "install firefox-esr and geckodriver"
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("--headless")
    preferences = {"network.dns.disabled": True, "network.trr.mode": 5, "network.proxy.type": 0}
    preferences["layout.css.prefers-color-scheme.content-override"] = int(not dark)
    for name, value in preferences.items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


def started(start, dark):
    with start(dark) as browser:
        browser.set_page_load_timeout(120)
        browser.set_window_size(1400, 1000)
        yield browser


@pytest.fixture(scope="session", params=[chromium, firefox])
def start(request):
    return request.param


@pytest.fixture(scope="session")
def browser(start):
    yield from started(start, dark=False)


@pytest.fixture
def dark_browser(start):
    yield from started(start, dark=True)
