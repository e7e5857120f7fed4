"""The console shows and controls schedules and webhooks."""

import re

from playwright.sync_api import expect

from support.api_server import get_button, get_run_status
from support.console_dialogs import confirm_action
from support.flows import wait_until
from support.webhook_senders import SECRET

# The rule matches only in leap years, so the schedule does not fire by itself during the test.
SCHEDULED_FLOW = """
    triggers: {leap: {cron: "0 2 29 2 *", timezone: Europe/Berlin}}
    nodes: {keep: {type: set, value: 1}}
"""
WEBHOOK_FLOW = """
    inputs: {text: {type: string}}
    triggers:
      ticket:
        webhook: {signature: token, secret: {env: HOOK_SECRET}}
        when: body.action == 'opened'
        inputs: {text: "{{ body.text }}"}
    nodes: {copy: {type: set, value: "{{ inputs.text }}"}}
"""
MARKUP = "<img src=x onerror=alert(1)> {{ 7 * 7 }}"


def get_rows(page, table_name):
    return page.get_by_role("table", name=table_name).locator("tbody tr")


def wait_for_trigger(api_server, kind, flow_name):
    wait_until(lambda: any(trigger["flow"] == flow_name for trigger in api_server.http.get(f"/api/{kind}").json()))


def test_schedule_paused_triggered_resumed_and_backfilled(page, api_server, add_flow):
    add_flow("rare", SCHEDULED_FLOW)
    wait_for_trigger(api_server, "schedules", "rare")
    page.keyboard.type("gt")
    expect(page.get_by_role("row", name="rare / leap")).to_contain_text(re.compile(r"29 Feb \d{4}, 02:00"))
    page.get_by_role("link", name="rare / leap").click()
    state = page.get_by_role("status", name="Schedule state")
    get_button(page, "Pause").click()
    page.get_by_label("Reason").fill(MARKUP)
    get_button(page, "Pause the schedule").click()
    expect(state).to_have_text("Paused")
    expect(page.get_by_role("status").filter(has_text="by token:server")).to_contain_text(MARKUP)
    expect(page.get_by_role("list", name="Next times")).to_have_count(0)

    confirm_action(page, "Run now", "Run now")
    expect(get_rows(page, "Firings")).to_contain_text(["Manual"])
    confirm_action(page, "Resume", "Resume the schedule")
    expect(state).to_have_text("Active")
    get_button(page, "Backfill").click()
    page.get_by_label("Start", exact=True).fill("2020-01-01T00:00")
    page.get_by_label("End", exact=True).fill("2019-01-01T00:00")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_be_visible()
    expect(get_button(page, "Start the backfill")).to_be_disabled()
    page.get_by_label("End", exact=True).fill("2020-12-31T00:00")
    expect(page.get_by_role("dialog")).to_contain_text("1 run would start")
    get_button(page, "Start the backfill").click()
    page.get_by_role("row", name="29 Feb 2020, 02:00").get_by_role("link").click()
    expect(get_run_status(page)).to_have_text("Completed")
    page.get_by_role("link", name="leap", exact=True).click()
    expect(state).to_be_visible()
    page.goto("/#/runs?flow=rare")
    expect(get_rows(page, "Runs").get_by_role("link", name="leap", exact=True)).to_have_count(2)
    # A scheduled run's id is longer than a phone's width.
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator("html, main, .table").evaluate_all("all => all.every(element => element.scrollWidth <= 360)")


def test_schedule_skipped_firings_explained_and_invalid_edit_reported(page, api_server, add_flow):
    flow_path = add_flow(
        "overlapping", "triggers: {poll: {interval: 1}}\nnodes: {review: {type: approval, message: Go}}"
    )
    wait_for_trigger(api_server, "schedules", "overlapping")
    page.goto("/#/triggers/overlapping/poll")
    expect(page.get_by_role("status", name="Schedule state")).to_have_text("Blocked")
    (blocking_run,) = api_server.http.get("/api/runs", params={"flow": "overlapping"}).json()["runs"]
    skipped_row = get_rows(page, "Firings").filter(has_text="Skipped").first
    expect(skipped_row.get_by_role("link")).to_have_text(blocking_run["id"])
    api_server.http.post("/api/schedules/overlapping/poll/pause")

    flow_path.write_text(flow_path.read_text().replace("message: Go", "message: '{{ nobody.text }}'"))
    notice = page.get_by_role("alert").filter(has_text="its triggers still run the last valid version")
    expect(notice).to_contain_text("nobody")
    expect(page.get_by_role("navigation").get_by_role("link", name="Triggers").locator(".count")).to_be_visible()
    notice.get_by_role("link", name="Open the flow").click()
    expect(page.get_by_role("heading", name="overlapping", exact=True)).to_be_visible()
    expect(notice).to_be_visible()


def test_deliveries_filtered_paged_shown_as_text_and_replayed(page, api_server, add_flow):
    flow_path = add_flow("hooked", WEBHOOK_FLOW)
    wait_for_trigger(api_server, "webhooks", "hooked")
    url = f"{api_server.url}/hooks/hooked/ticket"
    headers = {"authorization": f"Bearer {SECRET}", "x-note": MARKUP}
    api_server.http.post(url, headers=headers, json={"action": "opened", "text": MARKUP})
    api_server.http.post(url, headers=headers, json={"action": "opened", "message": MARKUP})
    for index in range(50):
        api_server.http.post(url, headers=headers, json={"action": "closed", "index": index})
    page.goto("/#/triggers?tab=webhooks&flow=hooked")
    expect(get_rows(page, "Webhooks")).to_contain_text([url])
    deliveries = get_rows(page, "Deliveries")
    expect(deliveries).to_have_count(50)
    get_button(page, "Next page").click()
    expect(deliveries).to_contain_text(["Invalid", "Started"])
    page.get_by_label("Outcome").select_option("invalid")
    expect(deliveries).to_contain_text(["text"])
    expect(deliveries).to_have_count(1)

    deliveries.get_by_role("link").click()
    expect(page.get_by_text(f"x-note: {MARKUP}")).to_be_visible()
    expect(page.get_by_text(f'"message":"{MARKUP}"')).to_be_visible()
    assert page.locator("main img").count() == 0
    assert SECRET not in page.content()
    flow_text = flow_path.read_text().replace("body.text", "body.message")
    flow_path.write_text(flow_text.replace("signature: token", "signature: github"))
    wait_until(lambda: "github" in api_server.http.get("/api/webhooks").text)
    confirm_action(page, "Replay", "Replay")
    expect(page.get_by_role("status", name="Outcome")).to_have_text("Started")
    page.locator(".facts div", has=page.get_by_text("Run", exact=True)).get_by_role("link").click()
    expect(get_run_status(page)).to_have_text("Completed")
    expect(page.get_by_text(MARKUP)).to_be_visible()
