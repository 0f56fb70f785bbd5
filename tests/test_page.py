"""The service's page, in Chromium."""

import re
import shutil

import numpy as np
import pytest
import soundfile
import soxr
from playwright.sync_api import expect, sync_playwright
from serving import TOKEN, eventually, serving
from support import HER_VOICE, HIS_VOICE, MAN, WOMAN

from streamtse.evaluation.signal_measures import si_sdr

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
expect.set_options(timeout=30_000)
LONG_NAME = "<b>" + "meeting_" * 25
# Lets a test see the microphones and what is played, and hold a decode or a microphone back.
SPIES = """
Object.assign(window, { tracks: [], played: [], gate: null });
const held = (owner, name, then = (x) => x) => {
  const original = owner[name];
  owner[name] = async function (...values) {
    const wait = gate?.promise;
    const result = then(await original.apply(this, values));
    await wait;
    return result;
  };
};
held(MediaDevices.prototype, "getUserMedia", (x) => (tracks.push(...x.getTracks()), x));
held(BaseAudioContext.prototype, "decodeAudioData");
const { start } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (when) {
  const { buffer } = this;
  if (when) played.push({ when, rate: buffer.sampleRate, data: buffer.getChannelData(0) });
  start.call(this, when);
};
"""
HOLD = "() => { gate = window.last = Promise.withResolvers(); }"
STOP_HOLDING = "() => { gate = null; }"
RELEASE = "() => { last.resolve(); return new Promise((done) => setTimeout(done, 300)); }"
MICROPHONES = "() => tracks.map((track) => track.readyState)"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    soundfile.write(folder / "ann.wav", HER_VOICE.samples, 16_000)
    soundfile.write(folder / "bob.wav", HIS_VOICE.samples, 16_000)
    soundfile.write(folder / "short.wav", (WOMAN + MAN)[:48_000], 16_000)
    soundfile.write(
        folder / f"{LONG_NAME}.flac", soxr.resample(WOMAN + MAN, 16_000, 48_000), 48_000
    )
    soundfile.write(folder / "silent.wav", np.zeros(32_000), 16_000)
    (folder / "notes.wav").write_text("not audio")
    return folder


@pytest.fixture(scope="module")
def browser(files):
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    flags.append(f"--use-file-for-fake-audio-capture={files / 'ann.wav'}")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module")
def url(quick_starter):
    with serving(quick_starter) as url:
        yield url


class Visitor:
    """Uses the page as a person would."""

    def __init__(self, page, files):
        self.page, self._files = page, files

    def pick(self, role, name, says=None):
        self.page.get_by_label(f"{role.title()} file").set_input_files(self._files / name)
        self.sees(role, says or f"{name}, ")

    def prepare(self, url):
        self.page.goto(url)
        self.pick("voice", "ann.wav")
        self.pick("mixture", "short.wav")

    def button(self, section, name):
        return self.page.locator(f"#{section}").get_by_role("button", name=name, exact=True)

    def press(self, section, name):
        self.button(section, name).click()

    def sees(self, section, text):
        expect(self.page.locator(f"#{section}").get_by_role("status")).to_contain_text(text)

    def save(self):
        self.sees("result", "Done")
        with self.page.expect_download() as download:
            self.page.get_by_role("link", name="Save").click()
        return download.value.suggested_filename, *soundfile.read(download.value.path())


@pytest.fixture
def visitor(browser, files):
    with browser.new_context(viewport={"width": 1_280, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.add_init_script(SPIES)
        yield Visitor(page, files)
    assert not faults


def test_one_click_runs_the_demo_and_one_player_plays_at_a_time(visitor, url):
    (page := visitor.page).goto(url)
    visitor.press("demo", "Keep the man")
    name, samples, _ = visitor.save()
    assert (name, si_sdr(samples, MAN) > 3.5) == ("mixture__man-reference.wav", True)
    for label in ("voice", "mixture", "result"):
        page.get_by_label(f"Player for the {label}").evaluate("(player) => player.play()")
    players = page.locator("audio")
    assert players.evaluate_all("(all) => all.map((x) => x.paused)") == [True, True, False]
    assert page.locator("#result canvas").evaluate(
        "(x) => x.getContext('2d').getImageData(0, 0, x.width, x.height).data.some(Boolean)"
    )


def test_a_recorded_voice_a_token_and_a_48_khz_file_fit_any_screen(visitor, quick_starter):
    page = visitor.page
    with serving(quick_starter, token=TOKEN) as url:
        page.goto(url)
        visitor.pick("mixture", f"{LONG_NAME}.flac")
        visitor.button("voice", "Record").dblclick()
        visitor.sees("voice", re.compile(r"Recording: ([3-9]|\d\d) s"))
        visitor.press("voice", "Stop")
        visitor.press("result", "Extract")
        visitor.sees("result", "token is missing or wrong")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.insert_text(f" {TOKEN} ")
        page.keyboard.press("Enter")
        name, samples, rate = visitor.save()
    assert page.evaluate(MICROPHONES) == ["ended"]
    assert (name.endswith("meeti__recorded-voice.wav"), rate) == (True, 48_000)
    assert si_sdr(soxr.resample(samples, 48_000, 16_000), WOMAN) > 3.5
    for width in (1_280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        boxes = [x.bounding_box() for x in page.locator("[role=status], #token input, audio").all()]
        for index, a in enumerate(boxes):
            assert not any(overlap(a, b) for b in boxes[:index])


def overlap(a, b):
    sides = ("x", "width"), ("y", "height")
    return all(a[x] < b[x] + b[size] and b[x] < a[x] + a[size] for x, size in sides)


def test_a_result_is_never_shown_for_audio_that_has_been_replaced(visitor, url):
    page, waiting = visitor.page, []
    visitor.prepare(url)
    page.route("**/v1/extract", lambda route: waiting.append(route), times=1)
    visitor.press("result", "Extract")
    with page.expect_event("requestfailed"):
        visitor.pick("voice", "bob.wav")
    visitor.sees("result", "Ready to extract")

    # The reply has come, and is still being decoded.
    page.evaluate(HOLD)
    with page.expect_event("requestfinished", lambda request: request.method == "POST"):
        visitor.press("result", "Extract")
    page.wait_for_timeout(200)
    page.evaluate(STOP_HOLDING)
    visitor.pick("voice", "ann.wav")
    page.evaluate(RELEASE)
    visitor.sees("result", "Ready to extract")
    expect(page.get_by_role("link", name="Save")).to_be_hidden()

    # A voice that is slow to decode is overtaken by the next one.
    page.evaluate(HOLD)
    visitor.pick("voice", "bob.wav", "Reading bob.wav")
    expect(visitor.button("result", "Extract")).to_be_disabled()
    page.wait_for_timeout(200)
    page.evaluate(STOP_HOLDING)
    visitor.pick("voice", "ann.wav")
    page.evaluate(RELEASE)
    visitor.press("result", "Extract")
    name, samples, _ = visitor.save()
    assert (name, si_sdr(samples, WOMAN[:48_000]) > 3.5) == ("short__ann.wav", True)


def test_the_page_names_only_audio_that_is_in_use_and_lets_go_of_the_microphone(visitor, url):
    page = visitor.page
    visitor.prepare(url)
    page.evaluate(HOLD)  # as while the browser asks for permission
    visitor.press("voice", "Record")
    visitor.press("voice", "Stop")
    page.evaluate(STOP_HOLDING)
    page.evaluate(RELEASE)
    visitor.sees("voice", "No voice yet")
    visitor.press("voice", "Record")
    visitor.sees("voice", "Recording")
    visitor.pick("voice", "ann.wav")
    assert page.evaluate(MICROPHONES) == ["ended", "ended"]
    pickers = page.locator("[type=file]")
    assert pickers.evaluate_all("(all) => all.map((x) => x.value)") == ["", ""]
    page.goto(f"{url}/health")
    page.go_back()
    assert pickers.evaluate_all("(all) => all.map((x) => x.value)") == ["", ""]
    visitor.pick("voice", "ann.wav")


def test_limits_and_obstacles_are_stated_before_any_upload(visitor, url, quick_starter):
    (page := visitor.page).goto(url)
    expect(page.locator("#voice")).to_contain_text("From 1 s to 5 minutes")
    expect(page.locator("#mixture")).to_contain_text("Up to 30 minutes and 100 MB")
    extract = expect(visitor.button("result", "Extract"))
    extract.to_have_accessible_description("This needs the voice and the mixture.")
    limits = {"max_reference_seconds": 4, "max_upload_bytes": 200_000}
    with serving(quick_starter, **limits) as strict:
        page.goto(strict)
        visitor.pick("voice", "ann.wav", "and the limit is 4 s")
        visitor.pick("mixture", f"{LONG_NAME}.flac", "and the limit is 0.2 MB")
        visitor.pick("mixture", "notes.wav", "notes.wav is not audio")
        visitor.pick("voice", "short.wav")
        extract.to_have_accessible_description("This needs the mixture.")
        visitor.pick("mixture", "bob.wav")
        visitor.sees("result", "The two files make 0.3 MB")
        extract.to_be_disabled()


def test_a_failing_hung_or_stopped_service_is_told_in_plain_words(visitor, quick_starter):
    page = visitor.page
    page.clock.install()
    with serving(quick_starter) as url:
        visitor.prepare(url)
        for status, says in ((502, "HTTP 502"), (413, "too large"), (200, "proxy")):
            error_page = {"status": status, "content_type": "text/html", "body": "<h1>Sorry</h1>"}
            page.route("**/v1/extract", lambda route, _, x=error_page: route.fulfill(**x), times=1)
            visitor.press("result", "Extract")
            visitor.sees("result", says)
        page.route("**/v1/extract", lambda route: None)
        visitor.press("result", "Extract")
        expect(page.get_by_role("progressbar")).to_be_visible()
        visitor.press("result", "Cancel")
        visitor.sees("result", "Cancelled")
        visitor.press("result", "Extract")
        page.clock.fast_forward("02:00")
        visitor.sees("result", "stopped answering")
        page.unroute_all(behavior="ignoreErrors")
        visitor.press("live", "Speak")
        visitor.sees("live", "Keeping ann.wav")
    visitor.sees("live", "shutting down")
    assert page.evaluate(MICROPHONES) == ["ended"]
    for section, button in (("result", "Extract"), ("live", "Speak")):
        visitor.press(section, button)
        visitor.sees(section, "cannot be reached")


def test_live_mode_learns_a_voice_from_the_microphone(visitor, url, quick_starter):
    (page := visitor.page).goto(url)
    visitor.press("live", "Speak")
    visitor.sees("live", "Listening")
    visitor.sees("live", "Keeping the voice that it has learnt")
    expect(page.locator("#live .delay")).to_have_text(re.compile(r"\d+ ms"))
    expect(page.locator("#live .held")).to_have_text(re.compile(r"10\d ms"))
    page.wait_for_function("() => document.querySelector('meter').value > 0.25")
    visitor.pick("voice", "bob.wav")
    visitor.sees("live", "Keeping bob.wav")
    visitor.press("live", "Stop")
    visitor.pick("voice", "silent.wav")
    visitor.press("live", "Speak")
    visitor.sees("live", "The voice is silent")
    assert page.evaluate(MICROPHONES) == ["ended", "ended"]
    eventually(lambda: quick_starter.open_streams == 0)


@pytest.mark.parametrize("bypass", [False, True])
def test_live_mode_plays_all_of_the_result_in_order(visitor, url, bypass):
    page = visitor.page
    visitor.prepare(url)
    page.get_by_role("switch", name="Bypass").set_checked(bypass)
    visitor.press("live", "Stream the mixture")
    visitor.sees("live", "Bypassed" if bypass else "Keeping ann.wav")
    visitor.sees("live", "Ready")
    blocks = page.evaluate("() => played.map((x) => ({ ...x, data: Array.from(x.data) }))")
    rate, lengths = blocks[0]["rate"], [len(x["data"]) for x in blocks]
    assert (np.diff([x["when"] for x in blocks]) * rate > np.array(lengths[:-1]) - 0.01).all()
    heard = soxr.resample(np.concatenate([x["data"] for x in blocks]), rate, 16_000)
    expected = (WOMAN + MAN if bypass else WOMAN)[:47_000]
    start = np.correlate(np.pad(heard, (500, 0))[:24_000], expected[:16_000]).argmax()
    assert si_sdr(np.pad(heard, 500)[start:][:47_000], expected) > (10 if bypass else 3.5)
