from playwright.sync_api import expect

from support.api_server import get_button


def get_sign_in_heading(page):
    return page.get_by_role("heading", name="Sign in to Perdure")


def test_sign_out_and_sign_in_apply_to_every_tab(page, api_server):
    second_tab = page.context.new_page()
    second_tab.goto("/#/runs")
    expect(second_tab.get_by_role("heading", name="Runs", exact=True)).to_be_visible()
    get_button(page, "Sign out").click()
    expect(get_sign_in_heading(second_tab)).to_be_visible()
    page.get_by_label("Token").fill(api_server.token)
    page.keyboard.press("Enter")
    expect(second_tab.get_by_role("heading", name="Runs", exact=True)).to_be_visible()


def test_tab_that_missed_sign_out_starts_no_run(page, api_server, add_flow):
    add_flow("stale", "nodes: {a: {type: set, value: 1}}")
    page.goto("/#/flows/stale")
    # A tab gets no storage event for its own change, as a frozen tab gets none for another's.
    get_button(page, "Start run").evaluate("(element) => { localStorage.clear(); element.click(); }")
    expect(get_sign_in_heading(page)).to_be_visible()
    assert api_server.http.get("/api/runs", params={"flow": "stale"}).json()["runs"] == []


def test_sign_out_ends_temporal_ui_session(page, api_server, add_flow):
    add_flow("linked", "nodes: {a: {type: set, value: 1}}")
    link = api_server.http.get(f"/api/runs/{api_server.run('linked')['id']}/temporal").json()["url"]
    assert page.request.get(link).status == 200
    with page.expect_response("**/api/session"):
        get_button(page, "Sign out").click()
    assert page.request.get(link.partition("?")[0]).status == 401
