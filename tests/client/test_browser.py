"""The playground and its module in real Chromium, in a network namespace with only loopback."""

import re
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from meanvc_core.presets import SAMPLE
from tests.browser import chromium, go_live, record
from tests.harness import Balancer, Server, eventually, own_network
from tests.support import ROOT, decibels, lag_ms, median_pitch

EXAMPLES_ORIGIN = "http://127.0.0.1:8001"
WATCH_STATUS = """() => {
  const status = document.querySelector("#live-status");
  window.shown = [];
  new MutationObserver(() => shown.push(status.textContent)).observe(status, { childList: true });
}"""
transports = pytest.mark.parametrize("transport", ["websocket", "webrtc"])
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with own_network(), chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    settings = {"port": 8000, "max_delay_ms": 9999, "cors_origins": EXAMPLES_ORIGIN}
    with Server(tmp_path_factory.mktemp("server"), **settings) as server:
        yield server


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["microphone"]) as context:
        errors, page = [], context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


@transports
def test_live_speech_comes_back_in_the_chosen_voice(server, page, transport):
    page.goto(server.url)
    go_live(page, transport)
    spoken, heard = record(page, 4)
    assert median_pitch(heard) > 190 > 130 > median_pitch(spoken)
    assert lag_ms(spoken, heard) > 40
    expect(page.locator("#delay")).to_have_text(re.compile(r"^\d+$"))

    page.check("[value=flint]", force=True)
    page.fill("#pitch", "-3")
    page.select_option("[name=profile]", "relaxed")
    assert 90 < median_pitch(record(page, 4)[1]) < 145
    eventually(lambda: server.metric("open_streams") == 1)
    page.click("#live")
    eventually(lambda: server.metric("open_streams") == 0)


@transports
@pytest.mark.slow
def test_a_drain_is_handed_over_and_a_crash_is_silent(browser, start_server, page, transport):
    old, new = (start_server(max_delay_ms=9999, drain_seconds=20) for _ in range(2))
    with closing(Balancer(old)) as balancer:
        page.goto(balancer.url)
        go_live(page, transport)
        page.evaluate(WATCH_STATUS)
        balancer.target = new
        old.process.terminate()
        assert old.process.wait(15) == 0
        assert median_pitch(record(page, 2)[1]) > 190
        assert new.metric("open_streams") == 1
        assert set(page.evaluate("shown")) == {"Live. Say something."}

        new.process.kill()
        expect(page.locator("#live-status")).to_contain_text("Reconnecting…")
        spoken, heard = record(page, 1)
        assert decibels(heard) < -100 < decibels(spoken)


MODULE_SCENES = """async () => {
  const { VoiceChanger } = await import("/meanvc.js");
  const [track] = (await navigator.mediaDevices.getUserMedia({ audio: true })).getAudioTracks();
  const reach = (changer, state) => new Promise((resolve) =>
    changer.addEventListener("state", () => changer.state === state && resolve()));

  const abandoned = new VoiceChanger({ voice: "lark" });
  abandoned.init({ track });
  await abandoned.destroy();

  const changer = (window.changer = new VoiceChanger({ voice: "typo" }));
  await changer.init({ track });
  await reach(changer, "failed");
  const code = changer.error.code;
  changer.update({ voice: "lark" });
  changer.update({ profile: "relaxed" });
  await reach(changer, "live");
  return [abandoned.state, code];
}"""


def test_the_module_recovers_from_mistakes_and_notices_a_frozen_server(server, page):
    page.goto(server.url)
    assert page.evaluate(MODULE_SCENES) == ["closed", "unknown_voice"]
    eventually(lambda: server.metric("open_streams") == 1)
    (gateway := psutil.Process(server.process.pid)).suspend()
    try:
        page.wait_for_function("changer.state === 'reconnecting'")
    finally:
        gateway.resume()
    page.wait_for_function("changer.state === 'live'")


def test_a_recorded_voice_is_enrolled_reported_and_named_as_text(server, page):
    name = "<img src=x onerror=alert(1)>"
    page.goto(server.url)
    page.click("#record")
    page.wait_for_timeout(6000)
    page.click("#record")
    expect(page.locator("#enrol-status")).to_contain_text("Ready")
    page.fill("#name", name)
    page.check("#consent")
    page.press("#name", "Enter")
    expect(page.locator("#enrol-status")).to_contain_text("s of speech")
    expect(page.locator(".voice:has(:checked) strong")).to_have_text(name)
    expect(page.locator("#pitch")).to_be_enabled()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label(f"Delete {name}").click()
    expect(page.locator(".voice")).to_have_count(6)


def test_a_file_is_converted_for_comparison_and_a_bad_clip_is_explained(server, page):
    page.goto(server.url)
    page.check("[value=lark]", force=True)
    page.set_input_files("#source", SAMPLE)
    page.get_by_role("button", name="Convert", exact=True).click()
    expect(page.locator("#comparison")).to_be_visible()
    samples = page.evaluate("""async () => {
      const bytes = await (await fetch(document.querySelector("#after").src)).arrayBuffer();
      const decoded = await new OfflineAudioContext(1, 1, 16000).decodeAudioData(bytes);
      return [...decoded.getChannelData(0)];
    }""")
    assert median_pitch(np.array(samples)) == pytest.approx(245, rel=0.1)

    page.set_input_files("#clip", ROOT / "README.md")
    page.fill("#name", "Text")
    page.check("#consent")
    page.press("#name", "Enter")
    expect(page.locator("#enrol-status")).to_contain_text("'README.md' is not an audio file")


@transports
def test_a_needed_key_and_a_full_server_are_explained(browser, start_server, page, transport):
    server = start_server(api_keys="secret", max_streams=1)
    page.goto(server.url)
    expect(page.locator("#voice-status")).to_contain_text("needs an API key")
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    page.select_option("[name=transport]", transport)
    with server.connect(headers={"Authorization": "Bearer secret"}):
        page.check("[value=lark]", force=True)
        page.click("#live")
        expect(page.locator("#live-status")).to_contain_text("is full")
    expect(page.locator("#live-status")).to_contain_text("Live")


@pytest.mark.parametrize(
    ("script", "words"),
    [("", "microphone is blocked"), ("delete Navigator.prototype.mediaDevices", "HTTPS")],
)
def test_a_missing_microphone_is_explained(server, browser, script, words):
    with browser.new_context(permissions=[]) as context:
        context.add_init_script(script)
        (page := context.new_page()).goto(server.url)
        page.click("#live")
        expect(page.locator("#live-status")).to_contain_text(words)


def test_it_works_by_keyboard_at_phone_width(server, page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.url)
    page.wait_for_selector(".voice")
    for key in ["Tab", "Tab", "ArrowDown", *["Tab"] * 4, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".voice:has(:checked) strong")).to_have_text("cedar")
    expect(page.locator("#live")).to_have_text("Stop")
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_example_imports_the_module_from_another_origin(server, page):
    command = [
        sys.executable,
        "-um",
        "http.server",
        "-b",
        "127.0.0.1",
        "-d",
        ROOT / "examples",
        "8001",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as pages:
        try:
            pages.stdout.readline()
            page.goto(f"{EXAMPLES_ORIGIN}/browser_call.html")
            page.wait_for_function("document.querySelector('button').onclick !== null")
            page.click("button")
            page.wait_for_function("document.querySelector('audio').srcObject")
            page.wait_for_timeout(1000)
            assert median_pitch(record(page, 3, "audio")[1]) > 190
        finally:
            pages.terminate()
