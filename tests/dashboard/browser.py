"""A headless Chromium that can reach loopback alone."""

import os
import shutil
from pathlib import Path
from typing import Any

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from lab import Lab
from support import eventually

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,900",
]


def program(name: str) -> str:
    """Without a path, Selenium would download one."""
    if not (path := shutil.which(name)):
        raise FileNotFoundError(f"{name} is not on the PATH")
    return path


class Browsing(Lab):
    def open_browser(self, url: str) -> None:
        options = webdriver.ChromeOptions()
        options.binary_location = program("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        for flag in FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else []):
            options.add_argument(flag)
        self.browser = webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
        self.addCleanup(self.browser.quit)
        self.browser.get(url)

    def script(self, source: str, *arguments: str) -> Any:
        return self.browser.execute_script(source, *arguments)

    def texts(self, selector: str) -> list[str]:
        """Of the visible elements that match."""
        source = """return [...document.querySelectorAll(arguments[0])]
            .filter((own) => own.checkVisibility()).map((own) => own.innerText ?? "")"""
        return list(self.script(source, selector))

    def see(self, selector: str, words: str = "") -> None:
        eventually(
            f"{selector} shows {words!r}", lambda: any(words in own for own in self.texts(selector))
        )

    def press(self, selector: str, keys: str = Keys.ENTER) -> None:
        """By keyboard, once it is there."""
        self.see(selector)
        self.browser.find_element(By.CSS_SELECTOR, selector).send_keys(keys)

    def photograph(self, name: str) -> None:
        """In light and in dark, if WILLIS_SCREENSHOTS names a folder."""
        if not (folder := os.environ.get("WILLIS_SCREENSHOTS")):
            return
        Path(folder).mkdir(parents=True, exist_ok=True)
        height = self.script("return document.body.offsetHeight + 60 + outerHeight - innerHeight")
        self.browser.set_window_size(1200, height)
        for scheme in ["dark", "light"]:
            media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
            self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
            self.browser.save_screenshot(f"{folder}/{name}-{scheme}.png")
        self.browser.set_window_size(1200, 900)
