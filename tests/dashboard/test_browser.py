"""The dashboard in Chromium."""

import signal

from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from browser import Browsing
from lab import TINY, kill
from support import eventually

SPLIT = "folds = 3, run = [0, 1]"
MARKUP = "<img src=x onerror=alert(1)>"
UNET = "architecture = 'unet-2d'\nrecipe = 'slices'\nsize = [32, 32]\nbatch = 8"


class Dashboard(Browsing):
    def test_a_study_from_submission_to_the_case_viewer(self) -> None:
        self.write_data(12, "56x64x32")
        coordinator = self.coordinator()
        self.sign_in()
        self.see("main", "There is no study yet")
        self.see("main", "No worker has joined")
        self.photograph("empty")

        models = {
            "narrow": f"{UNET}\nwidth = 4\nsteps = 300",
            "wide": f"{UNET}\nwidth = 8\nsteps = 300",
        }
        # It trains for as long as the test looks at it, and is then left out.
        long = {"long": f"{UNET}\nwidth = 4\nsteps = 30_000"}
        self.client("submit", self.write("phantoms", models | long, SPLIT))
        self.see("[aria-label=Queue]", "its cases are not prepared yet")
        self.worker(MARKUP)
        self.see("[aria-label=Workers]", MARKUP)
        self.see("[aria-label=Workers]", "training")
        self.photograph("cluster")

        self.press("a[href$='studies/phantoms']")
        self.follow_training()
        self.cancel_and_resume()
        self.client("submit", self.write("phantoms", models, SPLIT))
        self.press("h1 a")
        self.see("#study-state .state", "finished")
        self.see("#comparison", "predict nothing")
        self.see("#comparison .verdicts", "narrow")
        self.assertEqual(len(self.texts(".plot:first-child polyline")), 4)
        self.photograph("study-finished")
        self.look_at_the_worst_case()
        self.assertEqual(self.texts("main img"), [])
        messages = [own["message"] for own in self.browser.get_log("browser")]  # type: ignore[no-untyped-call]
        self.assertEqual([own for own in messages if "/session" not in own], [])

        self.press("header a")
        self.see("[aria-label=Studies]", "finished")
        kill(coordinator)
        self.see("#notice", "does not answer")
        self.see("main.stale", "phantoms")
        self.photograph("disconnected")
        self.coordinator()
        self.see("main:not(.stale)", "phantoms")
        self.assertEqual(self.texts("#notice"), [])
        self.see_a_failure()

        self.press("#sign-out")
        self.see("#sign-in")
        self.assertEqual(self.script("return [localStorage.length, document.cookie]"), [0, ""])
        self.assertNotIn("phantoms", self.browser.page_source)

    def sign_in(self) -> None:
        self.open_browser(f"http://{self.http}/")
        self.press("#token", "not a token é" + Keys.ENTER)
        self.see("#notice", "neither a whole token")
        self.photograph("sign-in")
        self.press("#token", self.token + Keys.ENTER)

    def follow_training(self) -> None:
        # The links keep the focus while the page changes around them.
        self.press("a.run", Keys.SHIFT)
        self.see("#comparison", "so far")
        self.see("a.run[data-state=training][href*='long/0']", "left")
        self.see(".plot:last-child .series-2")
        self.assertEqual(self.script("return document.activeElement.className"), "run")
        self.photograph("study")

    def cancel_and_resume(self) -> None:
        self.press("a.run[href*='long/0']")
        self.see("#run-state", "training")
        self.press("#cancel")
        self.browser.switch_to.alert.accept()
        self.see("#run-state", "cancelled")
        self.see(".log", "saved at step")
        self.photograph("run-cancelled")
        self.press("#resume")
        self.see(".facts", "Resumed from step")
        self.see("[aria-label=Gangs] tr:nth-child(2)", MARKUP)
        eventually("it has five plots", lambda: len(self.texts(".plot svg")) == 5)
        self.photograph("run")

    def look_at_the_worst_case(self) -> None:
        self.press("a[href$='/cases']")
        self.see("[aria-label=Cases]")
        rows = [own.split("\t") for own in self.texts("tbody tr")]
        worst = [min(map(float, row[3:])) for row in rows]
        self.assertEqual((len(rows), worst), (8, sorted(worst)))
        self.photograph("cases")

        self.press("tbody a")
        self.see("h1", rows[0][0])
        captions = ["truth", f"narrow: {rows[0][3]}", f"wide: {rows[0][4]}"]
        self.assertEqual(self.texts("figcaption"), 3 * captions)
        self.photograph("case")
        for plane, slices in [("axial", 32), ("coronal", 64), ("sagittal", 56)]:
            section = f"[data-slices$={plane}]"
            picture = f"return document.querySelector('{section} image').href.baseVal"
            before = self.script(picture)
            self.assertTrue(self.texts(f"{section} figure:first-child path.right:not([d=''])"))
            self.press(f"#{plane}", Keys.END + Keys.ARROW_LEFT)
            self.see(f"{section} .slider", f"slice {slices - 2} of 0 to {slices - 1}")
            self.assertNotEqual(self.script(picture), before)
        figure = self.browser.find_element(By.CSS_SELECTOR, "[data-slices$=axial] figure")
        ActionChains(self.browser).scroll_from_origin(
            ScrollOrigin.from_element(figure), 0, 100
        ).perform()
        self.see("[data-slices$=axial] .slider", "slice 29 of")

    def see_a_failure(self) -> None:
        self.client(
            "submit", self.write("diverges", {"unet": f"{TINY}\nsteps = 100\nlearning_rate = 1e30"})
        )
        self.press("a[href$='studies/diverges']")
        self.see(".reason.failed", "has diverged")
        self.see("#resume")
        self.photograph("study-failed")
        self.browser.get(f"http://{self.http}/#/studies/absent")
        self.see("#notice", 'There is no study "absent"')
        self.browser.get(f"http://{self.http}/#/../api/v1/cluster")
        self.see("#notice", "There is no such page")
        self.assertEqual(self.script("return document.querySelector('main').innerHTML"), "")

    def test_the_link_of_train_works_once(self) -> None:
        self.write_data()
        process, link = self.train(self.write("alone", {"unet": f"{TINY}\nsteps = 100"}), "--stay")
        self.open_browser(link)
        self.press("a[href$='studies/alone']")
        self.assertNotIn("code", self.browser.current_url)
        self.see("#comparison", "predict nothing")
        self.press("a.run")
        self.see(".log", "step 100 of 100")
        self.assertEqual(self.texts("main button"), [])

        self.press("#sign-out")
        self.browser.get(link)
        self.see("#notice", "still unused")
        self.assertEqual(self.texts("main h1"), [])
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(), 0)
