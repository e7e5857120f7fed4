"""The run page reports rejected responses, uncertain side effects and pending undos."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect
from temporalio.client import Client

from perdure_worker.embedded import temporal_server
from support.api_server import get_button, get_run_status
from support.console_locators import get_graph_node
from support.effects import create_note_node, read_notes
from support.flows import wait_until


def test_rejected_responses_shown_as_numbered_attempts(page, api_server, add_flow, model):
    add_flow(
        "prose",
        """
        nodes:
          extract:
            type: llm
            model: {model: lab/small, fallback: lab/other}
            prompt: Extract
            schema: {type: object, properties: {total: {type: number}}, required: [total]}
        """,
    )
    responses = ["Sure, *one* moment", "About 2*3*4", "I cannot say", "Still prose"]
    model.script(*responses, {"total": 24})
    page.goto(f"/#/runs/{api_server.run('prose')['id']}?node=extract")
    page.get_by_role("tab", name="Attempts").click()
    panel = page.get_by_role("tabpanel", name="attempts")
    titles = [*(f"Attempt {number}: invalid_output" for number in range(1, 5)), "Attempt 5: succeeded"]
    expect(panel.locator(".notice strong")).to_have_text(titles)
    expect(panel.locator(".prose")).to_have_text(responses)


def test_inbox_approves_undo_of_uncertain_step(page, api_server, add_flow):
    add_flow(
        "unsure",
        f"""
        nodes:
          charge:
            type: shell
            script: echo charged >> notes; sleep 600
            undo: {create_note_node("refunded {{ charge.text }}")}
        """,
    )
    run_id = api_server.run("unsure", wait=False)["id"]
    wait_until(lambda: "charged" in read_notes(api_server.directory))
    api_server.http.post(f"/api/runs/{run_id}/cancel").raise_for_status()
    page.goto(f"/#/runs/{run_id}")
    expect(get_graph_node(page, "charge")).to_have_attribute("data-status", "uncertain")
    expect(page.get_by_role("treeitem", name="charge, uncertain")).to_be_visible()
    expect(page.get_by_text("1 uncertain step")).to_be_visible()
    get_graph_node(page, "charge").click()
    expect(page.get_by_text("It may or may not have taken effect")).to_be_visible()

    page.get_by_role("link", name="Inbox").click()
    card = page.get_by_role("article", name="Undo charge?")
    expect(get_button(card, "Skip the undo")).to_be_visible()
    card.get_by_label("text").fill('"ch_1"')
    get_button(card, "Run the undo").click()
    expect(card.get_by_role("status")).to_have_text("Approved")
    card.get_by_role("link", name=run_id).click()
    expect(get_run_status(page)).to_have_text("Cancelled")
    expect(get_graph_node(page, "charge")).to_contain_text("undone")
    assert "refunded ch_1" in read_notes(api_server.directory)


def test_run_page_runs_pending_undos_after_terminate(page, api_server, add_flow, shared_home):
    add_flow(
        "terminated",
        f"""
        nodes:
          book: {{type: shell, script: "true", undo: {create_note_node("unbooked")}}}
          review: {{type: approval, message: Keep it, after: book}}
        """,
    )
    run_id = api_server.run("terminated")["id"]

    async def terminate_workflow():
        temporal = await Client.connect(temporal_server.find_running(shared_home).address)
        await temporal.get_workflow_handle(run_id).terminate()

    with ThreadPoolExecutor() as pool:  # Playwright's event loop occupies this thread.
        pool.submit(asyncio.run, terminate_workflow()).result()
    page.goto(f"/#/runs/{run_id}")
    expect(page.get_by_text("The work of book has not been undone.")).to_be_visible()
    get_button(page, "Run pending undos").click()
    get_button(page, "Run the undos").click()
    expect(get_graph_node(page, "book")).to_contain_text("undone")
    expect(get_run_status(page)).to_have_text("Cancelled")
    expect(get_button(page, "Run pending undos")).to_have_count(0)
    assert read_notes(api_server.directory).count("unbooked") == 1
