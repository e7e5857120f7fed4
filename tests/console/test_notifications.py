"""The console lists notifications with their outcomes, retries one, and sends a test."""

from playwright.sync_api import expect

from support.api_server import get_button
from support.web_server import run_web_server


def test_undelivered_notification_shown_retried_and_receiver_tested(page, api_server, add_flow):
    response = [503, {}, {}]
    with run_web_server(lambda request: response) as receiver:
        add_flow(
            "alerting",
            f"""
            notifications: [{{events: [failed], url: "{receiver.url}/alerts"}}]
            nodes: {{stop: {{type: fail, message: broken}}}}
            """,
        )
        run_id = api_server.run("alerting")["id"]
        page.goto("/#/settings?flow=alerting")
        row = page.get_by_role("row", name=run_id)
        expect(row).to_contain_text("503")
        expect(row).to_contain_text("Pending")
        get_button(page, "Send a test").click()
        dialog = page.get_by_role("dialog")
        get_button(dialog, "Send").click()
        expect(dialog.get_by_role("alert")).to_contain_text("503")
        get_button(dialog, "Go back").click()

        # The receiver still fails here, because an automatic retry that succeeded would remove the button.
        with page.expect_response("**/retry") as retry_response:
            get_button(row, "Retry now").click()
        assert retry_response.value.ok
        response[0] = 200
        api_server.http.post(retry_response.value.url)
        expect(row).to_contain_text("Delivered")
        get_button(page, "Send a test").click()
        get_button(dialog, "Send").click()
        expect(dialog.get_by_role("status")).to_contain_text("delivered")
