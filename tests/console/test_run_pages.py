import threading

from playwright.sync_api import expect

from support.api_server import get_button, get_run_status
from support.console_locators import get_details_panel, get_graph_node
from support.model_server import ScriptedResponse

STORY_FLOW = """
    inputs: {topic: {type: string}}
    models: {lab: {model: lab/small, price: {input: 1000, output: 2000}}}
    nodes:
      plan: {type: llm, model: lab, prompt: "Plan {{ inputs.topic }}", retry_interval: 0.01}
      write: {type: llm, model: lab, prompt: "Write {{ plan.text }}"}
      never: {type: set, value: 1, when: "1 > 2"}
    outputs: {story: "{{ write.text }}"}
"""
REFUND_FLOW = """
    tools:
      refund:
        description: Refund an order.
        parameters:
          type: object
          properties: {order: {type: integer}, amount: {type: number, maximum: 100}}
          required: [order, amount]
        approve: true
        run: {type: set, value: "refunded {{ args.amount }} on {{ args.order }}"}
    nodes: {agent: {type: llm, model: lab, prompt: Help, tools: [refund]}}
    outputs: {reply: "{{ agent.text }}"}
"""


def test_run_page_streams_started_run(page, add_flow, model):
    add_flow("story", STORY_FLOW)
    resume_event = threading.Event()
    model.script(
        "three acts",
        ScriptedResponse(
            "Once **upon** a time", thought="Begin gently.", resume_event=resume_event, pause_after_fragments=2
        ),
    )
    page.goto("/#/flows/story")
    get_button(page, "Start run").click()
    expect(page.get_by_text("This input is required")).to_be_visible()
    expect(page.get_by_label("topic")).to_be_focused()
    page.keyboard.type("tides")
    page.keyboard.press("Control+Enter")

    expect(get_details_panel(page).locator("strong", has_text="upon")).to_be_visible()
    expect(get_details_panel(page)).to_contain_text("Begin gently.")
    expect(get_details_panel(page)).not_to_contain_text("a time")
    for name, status in {"plan": "completed", "write": "running", "never": "skipped"}.items():
        expect(get_graph_node(page, name)).to_have_attribute("data-status", status)
    resume_event.set()
    expect(get_run_status(page)).to_have_text("Completed")
    expect(get_details_panel(page)).to_contain_text("Once upon a time")
    expect(page.get_by_role("treeitem")).to_have_count(3)
    assert model.prompts == ["Plan tides", "Write three acts"]
    run_id = page.url.rpartition("/")[2]
    assert f"/workflows/{run_id}" in page.get_by_role("link", name="Temporal UI").get_attribute("href")


def test_node_details_show_request_attempts_and_cost(page, api_server, add_flow, model):
    add_flow("inspected", STORY_FLOW)
    model.script(ScriptedResponse("overloaded", status=503), "three acts")
    page.goto(f"/#/runs/{api_server.run('inspected', {'topic': 'tides'})['id']}")
    get_graph_node(page, "plan").click()
    for expected_text in ("three acts", "10 in · 5 out", "$0.02"):
        expect(get_details_panel(page)).to_contain_text(expected_text)
    page.get_by_role("tab", name="Request").click()
    expect(get_details_panel(page)).to_contain_text("Plan tides")
    page.get_by_role("tab", name="Attempts").click()
    expect(get_details_panel(page).get_by_role("alert")).to_contain_text("overloaded")
    expect(get_details_panel(page)).to_contain_text("Attempt 2: succeeded")


def test_inbox_approves_tool_with_edited_arguments(page, api_server, add_flow, model):
    add_flow("shop", REFUND_FLOW)
    order = 2**63 - 1  # A JavaScript number would round it.
    model.script(ScriptedResponse(tool_calls=[("refund", {"order": order, "amount": 90})]), "Done")
    run_id = api_server.run("shop")["id"]
    page.get_by_role("link", name="Inbox").click()
    card = page.get_by_role("article", name="Call refund?")
    expect(card).to_contain_text("shop")
    card.get_by_label("amount").fill("400")
    get_button(card, "Approve with edits").click()
    expect(card.get_by_label("amount")).to_have_attribute("aria-invalid", "true")
    card.get_by_label("amount").fill("40.5")
    get_button(card, "Approve with edits").click()
    expect(card.get_by_role("status")).to_have_text("Approved")
    card.get_by_role("link", name=run_id).click()
    expect(get_run_status(page)).to_have_text("Completed")
    assert f"refunded 40.5 on {order}" in model.requests[1].tool_results[0]


def test_waiting_agent_tool_call_rejected(page, api_server, add_flow, model):
    add_flow("rejected", REFUND_FLOW)
    model.script(ScriptedResponse(tool_calls=[("refund", {"order": 1, "amount": 90})]), "Sorry")
    page.goto(f"/#/runs/{api_server.run('rejected')['id']}")
    expect(get_graph_node(page, "agent")).to_have_attribute("data-status", "waiting")
    get_graph_node(page, "agent").click()
    expect(get_details_panel(page).get_by_role("heading", name="agent")).to_be_visible()
    page.get_by_label("Comment").fill("Too much")
    get_button(page, "Reject").click()
    expect(get_run_status(page)).to_have_text("Completed")
    assert "Too much" in model.requests[1].tool_results[0]


def test_rerun_from_node_reuses_earlier_nodes(page, api_server, add_flow, model):
    add_flow("again", STORY_FLOW)
    model.script("three acts", "first draft", "second draft")
    page.goto(f"/#/runs/{api_server.run('again', {'topic': 'tides'})['id']}")
    get_graph_node(page, "write").click()
    get_button(page, "Rerun from here").click()
    get_button(page.get_by_role("dialog"), "Rerun").click()
    expect(get_details_panel(page)).to_contain_text("second draft")
    expect(get_run_status(page)).to_have_text("Completed")
    expect(get_graph_node(page, "plan")).to_contain_text("reused")
    assert model.prompts == ["Plan tides", "Write three acts", "Write three acts"]


def test_budget_paused_run_resumes_with_higher_limit(page, api_server, add_flow):
    add_flow("budgeted", STORY_FLOW)
    page.goto(f"/#/runs/{api_server.run('budgeted', {'topic': 'tides'}, max_tokens=1)['id']}")
    page.get_by_label("Token limit").fill("100000")
    get_button(page, "Resume").click()
    expect(get_run_status(page)).to_have_text("Completed")


def test_cancel_closes_model_request(page, api_server, add_flow, model):
    add_flow("stopped", STORY_FLOW)
    model.script(ScriptedResponse("slow words", resume_event=threading.Event(), pause_after_fragments=1))
    page.goto(f"/#/runs/{api_server.run('stopped', {'topic': 'tides'}, wait=False)['id']}")
    expect(get_details_panel(page)).to_contain_text("slow")
    get_button(page, "Cancel").click()
    get_button(page, "Cancel the run").click()
    expect(get_run_status(page)).to_have_text("Cancelled")
    model.wait(lambda: model.requests[0].client_disconnected)


def test_run_page_keyboard_navigation(page, api_server, add_flow):
    add_flow("keyed", STORY_FLOW)
    run_id = api_server.run("keyed", {"topic": "tides"})["id"]

    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.and_(page.locator(":focus")).count():
                return
        raise AssertionError(f"Tab never reached {target}")

    page.keyboard.type("gr")
    tab_to(page.get_by_role("link", name=run_id))
    page.keyboard.press("Enter")
    tab_to(get_graph_node(page, "plan"))
    page.keyboard.press("ArrowDown")
    expect(get_graph_node(page, "write")).to_be_focused()
    page.keyboard.press("Enter")
    tab_to(get_button(page, "Rerun from here"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog", name="Rerun from write?")).to_be_visible()
    page.keyboard.press("Escape")
    expect(get_button(page, "Rerun from here")).to_be_focused()
    tab_to(page.get_by_role("tab", name="Output"))
    page.keyboard.press("ArrowRight")
    expect(get_details_panel(page)).to_contain_text("Body sent to the model")
    tab_to(page.get_by_role("tree"))
    page.keyboard.press("ArrowUp")
    expect(page.get_by_role("treeitem", selected=True)).not_to_contain_text("write")
