"""What an admin and a user do, in headless Chromium. SCREENSHOTS=<folder> keeps pictures of it."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from chats import answers_in, turns
from compactor_tools.bundle import FUNCTION_ID, GENERATED, function_text
from compactor_tools.install import uninstall
from rig import until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH: `apt install chromium`")
expect.set_options(timeout=40_000)


@pytest.fixture
def open_page(rig):
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=CHROMIUM)) as browser,
    ):

        def open_page(api, path, *, width=1_100, height=950, theme="light"):
            api.post("/api/v1/users/user/settings/update", {"ui": {"showChangelog": False, "autoFollowUps": False}})
            size, allowed = {"width": width, "height": height}, ["clipboard-read", "clipboard-write"]
            context = browser.new_context(viewport=size, color_scheme=theme, permissions=allowed, locale="en-US")
            context.set_default_timeout(40_000)
            context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
            context.add_init_script(f"try {{ localStorage.token = {api.token!r} }} catch {{}}")
            context.add_cookies([{"name": "token", "value": api.token, "url": rig.host.url}])
            page = context.new_page()
            page.goto(rig.host.url + path)
            return page

        yield open_page
        for number, context in enumerate(browser.contexts):
            shoot(context.pages[0], f"last-{number}")
    rig.install()


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(700)
        page.screenshot(path=Path(folder) / f"{name}.png")


def set_valve(page, title, value):
    valve = page.get_by_text(title, exact=True).locator("xpath=../..")
    valve.get_by_role("button", name="Default").click()
    valve.locator("textarea").fill(value)


def test_an_admin_pastes_the_file_and_enables_it_on_one_model(rig, open_page):
    base = rig.model()
    preset = f"{base.id}-preset"
    rig.admin.describe_model(preset, base=base.id)
    uninstall(rig.admin)
    page = open_page(rig.admin, "/admin/functions/create")
    page.locator(".cm-content").click()
    page.evaluate("text => navigator.clipboard.writeText(text)", function_text())
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.press("ControlOrMeta+v")
    expect(page.get_by_placeholder("Function Name")).to_have_value("Context Compactor")
    page.get_by_role("button", name="Save & Create").click()
    page.get_by_role("button", name="Confirm").click()
    page.wait_for_url("**/admin/functions", timeout=120_000)
    page.get_by_role("switch").click()
    until(lambda: rig.admin.function(FUNCTION_ID)["is_active"])

    page.goto(f"{rig.host.url}/workspace/models/edit?id={preset}")
    page.get_by_role("button", name=re.compile("^Filters")).first.click()
    page.get_by_role("button", name="Context Compactor").first.click()
    page.get_by_role("button", name="Done").click()
    page.get_by_role("button", name="Save & Update").click()
    until(lambda: FUNCTION_ID in (rig.admin.models()[preset]["info"]["meta"].get("filterIds") or []))
    chat = rig.chat(base, turns(30))
    failed = chat.send("Next")
    assert failed.error and not chat.regenerate(failed, models=[preset]).error
    until(lambda: len(rig.user.get("/api/v1/prompts/")) == 3)


def test_an_admin_imports_the_json_and_sets_a_valve(rig, open_page):
    rig.admin.call("DELETE", f"/api/v1/functions/id/{FUNCTION_ID}/delete")
    page = open_page(rig.admin, "/admin/functions")
    page.locator("#documents-import-input").set_input_files(GENERATED.with_suffix(".json"))
    page.get_by_role("button", name="Confirm").click()
    page.get_by_role("button", name="Valves", exact=True).click()
    set_valve(page, "Context Window", "16 K")
    shoot(page, "valves")
    page.get_by_role("button", name="Save", exact=True).click()
    until(lambda: rig.admin.get(f"/api/v1/functions/id/{FUNCTION_ID}/valves") == {"context_window": "16 K"})


def test_a_user_sets_a_valve_and_types_the_commands(rig, open_page):
    model = rig.model()
    chat = rig.chat(model, turns(12))
    rig.talk(chat, range(13, 24))
    until(lambda: len(rig.user.get("/api/v1/prompts/")) == 3)
    page = open_page(rig.user, f"/c/{chat.id}")
    box = page.locator("#chat-input")

    def type_command(command, completed):
        box.click()
        page.keyboard.type(command, delay=40)
        expect(page.locator("#suggestions-container")).to_contain_text(command[1:])
        page.keyboard.press("Enter")
        expect(box).to_have_text(completed)
        page.keyboard.press("Enter")

    box.click()
    page.keyboard.type("/pin", delay=40)
    expect(page.locator("#suggestions-container")).to_contain_text("pin")
    page.keyboard.press("Enter")
    page.locator("#input-variable-0").fill("Prices are in <b>euros</b>.")
    page.get_by_role("button", name="Save", exact=True).click()
    expect(box).to_contain_text("/pin Prices are in")
    box.press("Enter")
    expect(page.get_by_text("Pinned. It stays in every request")).to_be_visible()
    type_command("/context", "/context show")
    expect(page.frame_locator("iframe").last.get_by_text("of 8,000 tokens")).to_be_visible()
    page.locator("iframe").last.evaluate("frame => frame.scrollIntoView({block: 'center'})")
    shoot(page, "context")
    type_command("/compact", "/compact now")
    expect(page.get_by_text("Your messages are unchanged")).to_be_visible()
    shoot(page, "compact")
    assert len(model.of_kind("chat")) == 11

    page.get_by_role("button", name="Controls").click()
    page.get_by_text("Valves", exact=True).click()
    page.locator("select", has_text="Functions").select_option("functions")
    page.locator("select", has_text="Context Compactor").select_option(FUNCTION_ID)
    set_valve(page, "Compact At", "80")
    page.keyboard.press("Tab")
    until(lambda: (rig.user.get(f"/api/v1/functions/id/{FUNCTION_ID}/valves/user") or {}).get("compact_at") == "80")
    box.fill("And now?")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Your valve compact_at is ignored").first).to_be_visible()
    until(lambda: len(model.of_kind("chat")) == 12)
    sent = model.of_kind("chat")[-1].text
    assert answers_in(sent) == [23] and "Prices are in <b>euros</b>." in sent and "/context" not in sent

    phone = open_page(rig.user, f"/c/{chat.id}", width=390, height=800, theme="dark")
    expect(phone.get_by_text("Your messages are unchanged")).to_be_visible()
    expect(phone.frame_locator("iframe").last.get_by_text("of 8,000 tokens")).to_be_visible()
    phone.locator("iframe").last.scroll_into_view_if_needed()
    shoot(phone, "phone")
