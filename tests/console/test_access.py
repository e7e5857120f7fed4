"""The console offers what the token's role may do, manages tokens, and shows who did what."""

import re

import pytest
from playwright.sync_api import expect

from support.api_server import get_button, get_run_status
from support.console_locators import get_details_panel
from support.model_server import ScriptedResponse

APPROVAL_FLOW = "nodes: {review: {type: approval, message: 'Ship <b>it</b>?'}}"
TOOL_FLOW = """
    tools:
      refund:
        description: Refund an order.
        parameters: {type: object, properties: {amount: {type: number}}}
        approve: true
        run: {type: set, value: "refunded {{ args.amount }}"}
    nodes: {agent: {type: llm, model: lab, prompt: Help, tools: [refund]}}
"""


@pytest.fixture
def create_token(api_server):
    """A function that creates a named token and returns its secret."""
    names = []

    def post_token(name, role):
        names.append(name)
        return api_server.http.post("/api/tokens", json={"name": name, "role": role}).json()["token"]

    yield post_token
    for name in names:
        api_server.http.delete(f"/api/tokens/{name}")


def get_caller(page):
    return page.get_by_role("group", name="Signed in as")


def switch_token(page, token, expected_name):
    page.goto(f"/#token={token}")
    expect(get_caller(page)).to_contain_text(expected_name)


def test_viewer_controls_disabled_and_forbidden_response_keeps_session(page, api_server, add_flow, create_token):
    add_flow("watched", APPROVAL_FLOW)
    run_id = api_server.run("watched")["id"]
    switch_token(page, create_token("auditor", "viewer"), "auditorviewer")
    page.goto(f"/#/runs/{run_id}")
    expect(page.get_by_role("article")).to_contain_text("This needs the approver role")
    expect(get_button(page, "Approve")).to_have_count(0)
    expect(get_button(page, "Cancel")).to_be_disabled()
    get_button(page, "Cancel").press("Enter")
    expect(page.get_by_text("This needs the operator role, and auditor has the viewer role.")).to_be_visible()
    expect(page.get_by_role("dialog")).to_have_count(0)

    page.goto("/#/flows/watched")
    expect(get_button(page, "Start run")).to_be_disabled()
    # The shortcut submits the form without its button, so the server's 403 is what refuses it.
    page.get_by_label("If a step fails").press("Control+Enter")
    expect(page.get_by_role("tabpanel").get_by_role("alert")).to_contain_text("operator")
    page.keyboard.press("Tab")
    page.keyboard.type("gs")
    page.get_by_role("tab", name="Tokens").click()
    expect(page.get_by_role("heading", name="Only an editor manages tokens")).to_be_visible()


def test_spent_budget_is_read_only_below_operator(page, api_server, add_flow, create_token):
    add_flow(
        "costly", "nodes: {a: {type: llm, model: lab, prompt: a}, b: {type: llm, model: lab, prompt: b, after: [a]}}"
    )
    run_id = api_server.run("costly", max_tokens=10)["id"]
    switch_token(page, create_token("reviewer", "approver"), "reviewerapprover")
    page.goto(f"/#/runs/{run_id}")
    expect(page.get_by_role("article")).to_contain_text("Only an operator can raise the budget.")
    expect(page.get_by_label("Token limit")).not_to_be_editable()
    expect(get_button(page, "Reject")).to_be_enabled()


def test_request_link_survives_sign_in_and_names_approver(page, api_server, add_flow, create_token, model):
    add_flow("linked_refund", TOOL_FLOW)
    model.script(ScriptedResponse(tool_calls=[("refund", {"amount": 90})]), "Done")
    run = api_server.run("linked_refund")
    link = f"/#/runs/{run['id']}?request={run['requests'][0]['id']}"
    get_button(page, "Sign out").click()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(link)
    page.get_by_label("Token").fill(create_token("lead", "approver"))
    page.keyboard.press("Enter")
    card = page.get_by_role("article", name="Call refund?")
    expect(card.get_by_label("amount")).to_have_value("90")
    expect(card.get_by_label("amount")).to_be_disabled()
    assert page.locator("html, main").evaluate_all("all => all.every(element => element.scrollWidth <= 360)")
    assert api_server.http.get(f"/api/runs/{run['id']}").json()["requests"] == run["requests"]

    card.get_by_label("Comment").fill("<i>fine</i>")
    get_button(card, "Approve").click()
    expect(get_run_status(page)).to_have_text("Completed")
    expect(get_details_panel(page)).to_contain_text(re.compile("was approved.*By token:lead.*<i>fine</i>"))
    get_button(page, "Show the whole run").click()
    page.get_by_role("tab", name="Actions").click()
    expect(page.get_by_role("list", name="Actions")).to_contain_text("token:lead approved agent")


def test_request_link_reports_expired_withdrawn_and_unknown_requests(page, api_server, add_flow):
    add_flow(
        "closing",
        """
        nodes:
          brief: {type: approval, message: Quick, timeout: 0.1, on_reject: continue}
          review: {type: approval, message: Slow, after: brief}
        """,
    )
    run_id = api_server.run("closing", wait=False)["id"]
    request_ids = {}
    for event in api_server.events(run_id):
        if event["type"] == "request":
            request_ids[event["node"]] = event["data"]["id"]
        if "review" in request_ids:
            break
    page.goto(f"/#/runs/{run_id}?request={request_ids['brief']}")
    expect(get_details_panel(page)).to_contain_text("This request has expired")
    page.goto(f"/#/runs/{run_id}?request=unknown")
    expect(get_details_panel(page).get_by_role("alert")).to_contain_text("has no request")
    page.goto(f"/#/runs/{run_id}?request={request_ids['review']}")
    expect(page.get_by_role("article")).to_contain_text("Slow")
    get_button(page, "Cancel").click()
    get_button(page, "Cancel the run").click()
    expect(get_details_panel(page)).to_contain_text("This request was withdrawn")
    expect(page.locator(".facts").first).to_contain_text("Cancelled bytoken:server")


def test_token_created_shown_once_and_revoked(page, api_server, add_flow):
    add_flow("limited", APPROVAL_FLOW)
    page.goto("/#/settings?tab=tokens")
    get_button(page, "New token").click()
    page.get_by_label("Name", exact=True).fill("not a name")
    page.get_by_label("Role").select_option(label="operator")
    get_button(page, "Add to flows").click()
    page.get_by_role("combobox", name="flows 1").select_option(label="limited")
    get_button(page, "Create the token").click()
    expect(page.get_by_label("Name", exact=True)).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Name", exact=True).fill("deploy")
    get_button(page, "Create the token").click()
    secret = page.get_by_role("textbox", name="New token").input_value()
    headers = {"authorization": f"Bearer {secret}"}
    expected_session = {"name": "deploy", "role": "operator", "flows": ["limited"]}
    assert api_server.http.get("/api/session", headers=headers).json() == expected_session

    get_button(page, "Done").click()
    expect(page.get_by_role("row", name="deploy")).to_contain_text("limited")
    expect(page.get_by_role("textbox")).to_have_count(0)
    assert secret not in page.content() + page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    get_button(page, "Revoke deploy").click()
    get_button(page, "Revoke the token").click()
    expect(page.get_by_role("row", name="deploy")).to_have_count(0)
    assert api_server.http.get("/api/session", headers=headers).status_code == 401
    page.get_by_role("tab", name="Actions").click()
    expect(page.get_by_role("row", name="revoked the token deploy")).to_contain_text("token:server")
