"""The console distinguishes a wait from an approval, and sends it an event."""

from playwright.sync_api import expect

from support.api_server import get_button, get_run_status
from support.console_locators import get_details_panel, get_graph_node

FLOW = """
    nodes:
      quote:
        type: wait
        timeout: 270000
        reminder_interval: 86400
        schema: {type: object, properties: {price: {type: number, maximum: 100}}, required: [price]}
      done: {type: wait, after: quote}
    outputs: {price: "{{ quote.data.price }}", result: "{{ done.data }}"}
"""


def test_waits_receive_events_from_inbox_and_run_page(page, api_server, add_flow):
    add_flow("vendor", FLOW)
    run_id = api_server.run("vendor")["id"]
    page.get_by_role("link", name="Inbox").click()
    row = page.get_by_role("table", name="Waiting for events").get_by_role("row", name="vendor · quote")
    for expected_text in ("in 3 days", "Every 1 d"):
        expect(row).to_contain_text(expected_text)
    expect(page.get_by_role("heading", name="Nothing is waiting for you")).to_be_visible()
    get_button(row, "Send an event").click()
    page.get_by_label("price").fill("400")
    get_button(page, "Send the event").click()
    expect(page.get_by_role("dialog").locator(".fault, [role=alert]")).to_contain_text("100")
    page.get_by_label("price").fill("40.5")
    page.keyboard.press("Control+Enter")
    expect(row).to_have_count(0)

    page.goto(f"/#/runs/{run_id}")
    expect(get_graph_node(page, "done")).to_contain_text("awaits an event")
    page.get_by_role("treeitem", name="done, waiting").click()
    expect(get_details_panel(page).get_by_role("heading", name="done")).to_be_visible()
    expect(get_button(page, "Approve")).to_have_count(0)
    get_button(page, "Send an event").click()
    page.get_by_role("dialog").get_by_role("textbox").fill('["shipped"]')
    get_button(page, "Send the event").click()
    expect(get_run_status(page)).to_have_text("Completed")
    expect(get_details_panel(page)).to_contain_text("token:server sent an event to done")
    assert api_server.http.get(f"/api/runs/{run_id}").json()["outputs"] == {"price": 40.5, "result": ["shipped"]}
