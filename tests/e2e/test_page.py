"""The page at the root of the HTTP port, in a real browser."""

import math

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.browser import HOST_NAME, chromium, resize
from harness.protos import ROOT
from harness.server import Router, eventually, request, route
from harness.templates import TEMPLATES
from harness.web import CHAT, call, send

FOLDER = ROOT / "router/api/page"
FILES = {
    f"/page/{file.name}": file for end in ("css", "js", "svg") for file in FOLDER.glob(f"*.{end}")
}
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>&amp;</b>'


class Page:
    def __init__(self, browser, url, width=1200):
        self.browser = browser
        resize(browser, width, 800)
        browser.get(url)

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        """The last visible element that matches, once there is one."""
        return eventually(lambda: [one for one in self.all(selector) if one.is_displayed()])[-1]

    def text(self, selector):
        return self.find(selector).get_property("textContent")

    def send(self, message, **settings):
        for name, value in settings.items():
            field = self.find("#" + name.replace("_", "-"))
            field.clear()
            field.send_keys(str(value))
        self.find("#message").send_keys(message, Keys.ENTER)

    def ask(self, message, **settings):
        self.send(message, **settings)
        self.find("#send")  # It is hidden while an answer streams.

    def ask_again(self):
        self.find(".again").click()
        self.find("#send")

    def shades(self):
        """Each shaded piece of the first answer, with the probability that its shade stands for."""
        return self.browser.execute_script(
            """return [...document.querySelectorAll(".first .token")].map((token) =>
                   [token.textContent, 1 - token.style.getPropertyValue("--doubt")])"""
        )


@pytest.fixture(scope="module")
def session():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(session):
    """No test may leave an uncaught error, or anything that the page's policy had to block."""
    yield session
    session.get("about:blank")
    assert [entry for entry in session.get_log("browser") if entry["source"] != "network"] == []


def script(text):
    return [*text.encode(), tiny.END]


def test_an_answer_is_the_apis_and_comes_again(browser, server):
    seed = 2**64 - 3  # JavaScript's numbers would round it.
    question = "Name three rivers."
    page = Page(browser, server.url)
    page.ask(question, seed=seed, temperature=0.8, max_tokens=12)
    body = {"messages": [{"role": "user", "content": question}], "logprobs": True}
    reply = call(server, CHAT, body | {"seed": seed, "temperature": 0.8, "max_tokens": 12})
    [choice] = reply["choices"]
    assert page.text(".first") == choice["message"]["content"]
    assert page.shades() == [
        [entry["token"], pytest.approx(math.exp(entry["logprob"]), abs=1e-9)]
        for entry in choice["logprobs"]["content"]
    ]
    assert (
        len({token.value_of_css_property("background-color") for token in page.all(".token")}) > 4
    )
    assert (page.text(".seed"), page.text("#model")) == (str(seed), "smollm")
    assert page.text(".fingerprint") == reply["system_fingerprint"]

    ActionChains(browser).move_to_element(page.all(".token")[0]).perform()
    assert f"{100 * page.shades()[0][1]:.1f}" in page.text("#token-details .chosen")

    before = server.status().completion_tokens
    page.ask_again()
    assert page.text(".verdict").startswith("The same answer: all 12 tokens")
    assert page.text(".second") == page.text(".first")
    assert server.status().completion_tokens == before + 12


def test_asking_again_notices_one_changed_bit(browser, scripted):
    def nudge(report):
        for row in report.rows[2:3]:
            row.candidates[0].logprob = -0.5 - 2**-24

    scripted.worker.script = script("hello")
    page = Page(browser, scripted.url)
    page.ask("hi")
    scripted.worker.edit = nudge
    page.ask_again()
    assert page.text(".second") == page.text(".first") == "hello"
    assert page.text(".verdict") == "The answers differ, from token 3 on."
    first, second = scripted.worker.opens
    first.age_micros = second.age_micros
    assert first == second  # With the seed that the page chose.


def test_markup_stays_text(browser, tiny_model):
    with (
        ScriptedWorker(tiny.VOCAB_SIZE) as worker,
        route(tiny_model, [worker], "--served-model-name", MARKUP) as router,
    ):
        worker.script = script(MARKUP + "\n  é🙂")
        page = Page(browser, router.url)
        page.ask(MARKUP)
        assert page.text(".question") == page.text("#model") == MARKUP
        assert page.text(".first") == MARKUP + "\n  é🙂"
        assert page.shades()[-1] == ["🙂", pytest.approx(math.exp(4 * -0.5))]
        assert page.all(".turn :is(img, script, b), #model *") == []
        assert browser.title == "Tandem"


def test_reasoning_is_shown_apart(browser, tiny_model):
    flags = ["--chat-template", TEMPLATES / "reasoning.jinja"]
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, route(tiny_model, [worker], *flags) as router:
        worker.script = script("<think>\nHm, so.\n</think>\n\nYes, 1 < 2.")
        page = Page(browser, router.url)
        page.ask("hi")
        assert (page.text(".reasoning"), page.text(".text")) == ("Hm, so.", "Yes, 1 < 2.")
        assert [text for text, _ in page.shades()] == list("Hm, so.Yes, 1 < 2.")


def test_the_conversation_is_sent_until_it_is_cleared(browser, scripted):
    scripted.worker.script = script("reply")
    page = Page(browser, scripted.url)
    page.ask("first")
    page.ask("refused", seed="9" * 20)
    assert "seed" in page.text(".turn .error")
    assert page.find("#message").get_property("value") == "refused"
    page.find("#message").clear()
    page.ask("second", seed=1)
    page.find("#clear").click()
    page.ask("third")
    words = [b"first", b"reply", b"refused", b"second", b"third"]
    prompts = [bytes(id for id in opened.prompt if id < 256) for opened in scripted.worker.opens]
    sent = [[word for word in words if word in prompt] for prompt in prompts]
    assert sent == [[b"first"], [b"first", b"reply", b"second"], [b"third"]]
    assert len(page.all(".turn")) == 1


def test_a_stopped_answer_is_compared_as_far_as_it_went(browser, scripted):
    scripted.worker.script = list(b"endless")
    page = Page(browser, scripted.url)
    page.send("hi")
    eventually(lambda: page.text(".first") == "endless")
    page.find("#stop").click()
    eventually(lambda: scripted.worker.closed)
    page.ask_again()
    assert page.text(".verdict").startswith("The same answer: all 7 tokens")


def test_the_plots_follow_each_replica(browser, tiny_model):
    with (
        ScriptedWorker(tiny.VOCAB_SIZE) as one,
        ScriptedWorker(tiny.VOCAB_SIZE) as other,
        route(tiny_model, [one, other]) as router,
    ):

        def shown(worker, selector):
            [card] = [card for card in page.all(".replica") if worker.address in card.text]
            return card.find_element(By.CSS_SELECTOR, selector)

        one.script = other.script = list(b"a" * 50)
        page = Page(browser, router.url)
        page.find(".replica")
        stream = router.stream(request("hi", 99))
        next(stream)
        busy, idle = (one, other) if one.opens else (other, one)
        eventually(lambda: shown(busy, ".load b").text == "1 running, 0 queued")
        eventually(lambda: page.text("#totals") == "50 tokens served")
        stream.cancel()
        assert shown(busy, ".speed .peak").text != shown(idle, ".speed .peak").text == "peak 0"
        for worker, levels in [(busy, 2), (idle, 1)]:
            points = shown(worker, ".load polyline").get_dom_attribute("points").split()
            assert len({point.split(",")[1] for point in points}) == levels
        idle.server.stop(0).wait()
        eventually(lambda: shown(idle, ".state").text == "unreachable")
        assert page.text("#health") == "ready"
    eventually(lambda: page.text("#health") == "the server does not answer")


@pytest.fixture
def keyed(tiny_model, tmp_path):
    (tmp_path / "keys").write_text("sesame\n")
    flags = ["--api-keys-file", tmp_path / "keys", "--served-model-name", "private-name"]
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, Router(tiny_model, [worker], *flags) as router:
        yield router


def test_without_a_key_there_are_only_the_files(keyed):
    for path, file in {"/": FOLDER / "index.html", **FILES}.items():
        with send(keyed, path) as connection:
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, file.read_bytes())
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and response.headers["X-Content-Type-Options"] == "nosniff"
    for path in ["/status", "/page/page.cc", "/page/../status"]:
        assert "private-name" not in str(call(keyed, path, status=401))
    status = call(keyed, "/status", headers={"Authorization": "Bearer sesame"})
    assert status["model"] == "private-name"


def test_the_page_asks_for_a_key(browser, keyed):
    keyed.worker.script = script("welcome")
    page = Page(browser, keyed.url)
    page.find("#key").send_keys("wrong", Keys.ENTER)
    assert "does not know" in page.text("#key-error")
    assert "private-name" not in browser.page_source
    page.find("#key").send_keys("sesame", Keys.ENTER)
    page.ask("hi")
    assert (page.text(".first"), page.text("#model")) == ("welcome", "private-name")
    assert "sesame" not in browser.current_url
    browser.refresh()
    assert page.text("#model") == "private-name"


@pytest.mark.parametrize("allowed", [False, True])
def test_a_host_name_needs_its_flag(browser, tiny_model, tmp_path, allowed):
    (tmp_path / "keys").write_text("sesame\n")  # With keys, the server answers to any name.
    flags = ["--api-keys-file", tmp_path / "keys", *["--allowed-hosts", HOST_NAME] * allowed]
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, Router(tiny_model, [worker], *flags) as router:
        worker.script = script("welcome")
        page = Page(browser, router.url.replace("127.0.0.1", HOST_NAME))
        if allowed:
            page.find("#key").send_keys("sesame", Keys.ENTER)
            page.ask("hi")
            assert (page.text(".first"), page.all("#no-script")) == ("welcome", [])
        else:
            assert "--allowed-hosts" in page.text("#no-script")


@pytest.mark.parametrize("width", [320, 1200])
def test_nothing_is_wider_than_the_screen(browser, scripted, width):
    scripted.worker.script = script("W" * 200)
    page = Page(browser, scripted.url, width)
    page.ask("M" * 200)
    for part in map(page.find, ["html", "#turns", "#composer", "aside"]):
        assert part.get_property("scrollWidth") <= part.get_property("clientWidth") <= width
