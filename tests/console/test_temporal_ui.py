"""The printed link to the embedded server's UI, in a browser."""

from playwright.sync_api import expect

FLOW = """
inputs: {amount: {type: integer, default: 471100}}
nodes:
  ask: {type: approval, message: "Refund {{ inputs.amount }}?"}
outputs: {approved: "{{ ask.approved }}"}
"""
TIMEOUT_MILLISECONDS = 90_000


def test_temporal_link_shows_values_and_sends_signals(browser, client, write_flow):
    run = client.run(write_flow(FLOW))
    link = client.temporal_link(run.id)
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        page = context.new_page()
        assert page.goto(link.partition("?")[0]).status == 401

        page.goto(link)
        expect(page.get_by_text("471100").first).to_be_visible(timeout=TIMEOUT_MILLISECONDS)
        assert "token" not in page.url
        page.get_by_role("button", name="More Actions").click()
        page.get_by_role("menuitem", name="Send a Signal").click()
        dialog = page.get_by_role("dialog")
        dialog.locator("button:has(#signal-select)").click()
        page.get_by_role("option", name="approve", exact=True).click()
        with page.expect_response("**/signal/**") as response:
            dialog.get_by_role("button", name="Submit").click()
        assert response.value.status == 200
    assert client.wait(run.id, through_requests=True).outputs == {"approved": True}
