"""Headless Chromium, which reaches nothing but loopback."""

import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

# A name that the browser takes for this machine, as if the server ran on another.
HOST_NAME = "llm.example"
FLAGS = [
    "--headless",
    "--no-sandbox",  # Its sandbox does not run as root, nor in most containers.
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """A WebDriver. With both programs named, Selenium downloads nothing."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not browser or not driver:
        pytest.skip("Chromium is not installed (Debian's chromium and chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def resize(session, width, height):
    """Sets the size of the page itself. A window has a frame, and a least width."""
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    session.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
