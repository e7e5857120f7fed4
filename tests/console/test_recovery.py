"""The console pauses, resumes, skips, reruns and retries."""

import threading

from playwright.sync_api import expect

from support.api_server import get_button, get_run_status
from support.console_dialogs import confirm_action
from support.console_locators import get_details_panel, get_graph_node
from support.effects import create_note_node, read_notes
from support.model_server import ScriptedResponse

DRAFT_FLOW = """
    nodes:
      plan: {type: llm, model: lab, prompt: Plan, retry_interval: 0.01}
      write: {type: llm, model: lab, prompt: "Write {{ plan.text }}", retry_interval: 0.01}
    outputs: {story: "{{ write.text }}"}
"""
MAP_FLOW = """
    nodes:
      each:
        type: map
        over: [a, b, c]
        nodes: {send: {type: llm, model: lab, prompt: "{{ item }}"}}
        outputs: {text: "{{ send.text }}"}
      join: {type: set, value: "{{ each.results | select | map(attribute='text') | join(' ') }}"}
    outputs: {joined: "{{ join.value }}"}
"""
ECHO_FLOW = """
    inputs: {text: {type: string}}
    nodes: {say: {type: llm, model: lab, prompt: "{{ inputs.text }}"}}
"""


def test_run_outage_then_rejected_key_shown_and_resumed_from_inbox(page, api_server, add_flow, model):
    add_flow("outage", DRAFT_FLOW)
    retry_event = threading.Event()
    resume_event = threading.Event()
    model.script(
        "three acts",
        ScriptedResponse("overloaded", status=503),
        ScriptedResponse("the key has expired", status=401, resume_event=retry_event),
        ScriptedResponse("Once upon a time", resume_event=resume_event),
    )
    run_id = api_server.run("outage", wait=False)["id"]
    page.goto(f"/#/runs/{run_id}")
    wait_notice = page.get_by_role("status").filter(has_text="Waiting to retry write: unavailable")
    expect(wait_notice).to_contain_text("overloaded")
    retry_event.set()
    expect(get_run_status(page)).to_have_text("Paused")
    expect(wait_notice).to_have_count(0)

    inbox_link = page.get_by_role("link", name="Inbox")
    expect(inbox_link.locator(".count")).to_have_text("1")
    inbox_link.click()
    expect(page.get_by_role("table", name="Paused runs")).to_contain_text("the key has expired")
    page.get_by_role("link", name=run_id).click()
    pause_notice = page.get_by_role("status").filter(has_text="Paused because write failed: auth")
    expect(pause_notice).to_contain_text("Finished work is kept (1 model call)")
    pause_notice.get_by_text("From a terminal").click()
    expect(pause_notice).to_contain_text(f"perdure resume {run_id}")
    expect(get_graph_node(page, "write")).to_have_attribute("data-status", "failed")
    get_button(page, "Resume").click()
    expect(get_graph_node(page, "write")).to_have_attribute("data-status", "running")
    resume_event.set()
    expect(get_run_status(page)).to_have_text("Completed")
    expect(inbox_link.locator(".count")).to_have_count(0)
    assert model.prompts == ["Plan", *["Write three acts"] * 3]


def test_run_started_with_pause_policy_skips_failed_steps(page, add_flow, model):
    add_flow("skipping", MAP_FLOW)
    all_sent_event = threading.Event()
    rejection = ScriptedResponse("<b>not this one</b>", status=400, resume_event=all_sent_event)
    model.respond = lambda request: "A" if request.prompt == "a" else rejection
    page.goto("/#/flows/skipping")
    page.get_by_label("If a step fails").select_option("pause")
    get_button(page, "Start run").click()
    model.wait(lambda: len(model.requests) == 3)
    all_sent_event.set()
    failed_steps = page.get_by_role("list", name="Failed steps").get_by_role("listitem")
    expect(failed_steps).to_contain_text(["<b>not this one</b>"] * 2)
    expect(get_graph_node(page, "each")).to_have_attribute("data-status", "paused")
    expect(get_graph_node(page, "each")).to_contain_text("1 done · 2 failed")

    get_button(page, "Skip each[1].send").click()
    outputs_field = page.get_by_role("dialog").get_by_label("Outputs")
    for invalid_text, expected_message in [("{text", "This is not JSON"), ('{"txet": "x"}', "txet")]:
        outputs_field.fill(invalid_text)
        get_button(page, "Skip the step").click()
        expect(page.get_by_role("dialog").locator(".fault, [role=alert]").first).to_contain_text(expected_message)
    outputs_field.fill('{"text": "first"}')
    page.keyboard.press("Control+Enter")
    expect(failed_steps).to_have_count(1)
    expect(get_run_status(page)).to_have_text("Paused")

    get_button(failed_steps, "each[2].send").click()
    get_button(page, "Skip each[2].send").click()
    outputs_field.fill('{"text": "second"}')
    get_button(page, "Skip the step").click()
    expect(get_run_status(page)).to_have_text("Completed")
    for expected_text in ("Skipped after it failed", "not this one", "second"):
        expect(get_details_panel(page)).to_contain_text(expected_text)
    get_button(page, "Show the whole run").click()
    expect(get_details_panel(page)).to_contain_text("A first second")
    assert sorted(model.prompts) == ["a", "b", "c"]


def test_paused_run_resumes_on_edited_flow_after_rejection(page, api_server, add_flow, model):
    flow_text = """
        on_error: pause
        nodes:
          plan: {type: llm, model: lab, prompt: Plan}
          check: {type: fail, message: not ready, after: plan}
    """
    flow_path = add_flow("edited", flow_text)
    original_text = flow_path.read_text()
    page.goto(f"/#/runs/{api_server.run('edited')['id']}")
    flow_path.write_text(original_text.replace("prompt: Plan", "prompt: Other"))
    confirm_action(page, "Resume on the edited flow", "Resume the run")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("plan")
    expect(get_run_status(page)).to_have_text("Paused")

    fixed_nodes = "check: {type: set, value: ready, after: plan}\n  added: {type: set, value: 1, after: check}"
    flow_path.write_text(original_text.replace("check: {type: fail, message: not ready, after: plan}", fixed_nodes))
    get_button(page, "Resume the run").click()
    expect(get_run_status(page)).to_have_text("Completed")
    expect(get_graph_node(page, "added")).to_have_attribute("data-status", "completed")
    assert model.prompts == ["Plan"]


def test_running_run_paused_then_cancelled_undoes_work(page, api_server, add_flow, model):
    add_flow(
        "booking",
        f"""
        nodes:
          book: {{type: shell, script: "true", undo: {create_note_node("released the seat")}}}
          plan: {{type: llm, model: lab, prompt: Plan, after: book}}
          write: {{type: llm, model: lab, prompt: Write, after: plan}}
        """,
    )
    resume_event = threading.Event()
    model.script(ScriptedResponse("three acts", resume_event=resume_event))
    page.goto(f"/#/runs/{api_server.run('booking', wait=False)['id']}")
    model.wait(lambda: model.active == 1)
    get_button(page, "Pause").click()
    page.get_by_label("Reason").fill("checking the prices")
    get_button(page, "Pause the run").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    resume_event.set()
    expect(page.get_by_role("status").filter(has_text="Paused on request")).to_contain_text("checking the prices")
    expect(get_graph_node(page, "plan")).to_have_attribute("data-status", "completed")
    expect(page.locator(".facts")).to_contain_text("Paused bytoken:server")

    get_button(page, "Cancel").click()
    expect(page.get_by_role("dialog")).to_contain_text("undone")
    get_button(page, "Cancel the run").click()
    expect(get_run_status(page)).to_have_text("Cancelled")
    assert read_notes(api_server.directory).count("released the seat") == 1
    assert model.prompts == ["Plan"]


def test_map_tolerated_failure_shown_and_rerun_from_nested_step(page, api_server, add_flow, model):
    add_flow("tolerant", MAP_FLOW.replace("type: map", "type: map\n        max_failures: 1"))
    first_responses = {"b": ScriptedResponse("no", status=400)}
    model.respond = lambda request: first_responses.pop(request.prompt, request.prompt.upper())
    page.goto(f"/#/runs/{api_server.run('tolerant')['id']}")
    expect(get_graph_node(page, "each")).to_contain_text("3 items · 1 failed")
    get_button(page.get_by_role("status").filter(has_text="each: 1 of 3 items failed"), "Show").click()
    expect(get_details_panel(page)).to_contain_text("1 item failed, within max_failures")
    page.get_by_role("treeitem", name="each[1], failed").click()
    page.keyboard.press("ArrowRight")
    page.get_by_role("treeitem", name="each[1].send, failed").click()
    confirm_action(page, "Rerun from here", "Rerun")

    expect(get_details_panel(page)).to_contain_text("A B C")
    get_graph_node(page, "each").click()
    expect(page.get_by_role("treeitem", name="each[1], completed")).not_to_contain_text("reused")
    reused_item = page.get_by_role("treeitem", name="each[0], completed")
    expect(reused_item).to_contain_text("reused")
    reused_item.click()
    expect(get_graph_node(page, "send")).to_contain_text("reused")
    assert sorted(model.prompts) == ["a", "b", "b", "c"]


def test_loop_rerun_from_pass_marks_earlier_passes_reused(page, api_server, add_flow, model):
    add_flow("looping", "nodes: {polish: {type: loop, max: 2, nodes: {edit: {type: llm, model: lab, prompt: Edit}}}}")
    page.goto(f"/#/runs/{api_server.run('looping')['id']}?node=polish[1].edit")
    confirm_action(page, "Rerun from here", "Rerun")
    expect(page.get_by_text("Rerun of")).to_be_visible()
    expect(get_run_status(page)).to_have_text("Completed")
    get_graph_node(page, "polish").click()
    expect(page.get_by_role("treeitem", name="polish[0], completed")).to_contain_text("reused")
    expect(page.get_by_role("treeitem", name="polish[1], completed")).not_to_contain_text("reused")
    assert model.prompts == ["Edit"] * 3


def test_runs_filtered_by_error_retried_after_preview(page, api_server, add_flow, model):
    add_flow("retried", ECHO_FLOW)
    model.script(*(ScriptedResponse("no", status=status) for status in (400, 400, 401)))
    paused_id = api_server.run("retried", {"text": "paused"}, on_error="pause")["id"]
    failed_id = api_server.run("retried", {"text": "failed"})["id"]
    other_id = api_server.run("retried", {"text": "other"})["id"]
    page.get_by_role("link", name="Runs").click()
    run_links = page.get_by_role("table", name="Runs", exact=True).get_by_role("link")
    page.get_by_label("Status").select_option("paused")
    expect(run_links).to_have_text([paused_id])
    page.get_by_label("Status").select_option("")
    page.get_by_label("Since").select_option("1h")
    page.get_by_label("Error type").fill("bad_request")
    page.keyboard.press("Enter")
    expect(run_links).to_have_text([failed_id, paused_id])

    get_button(page, "Retry").click()
    dialog = page.get_by_role("dialog", name="Retry 2 runs?")
    expect(dialog.get_by_role("row", name=paused_id)).to_contain_text("Resume")
    expect(dialog.get_by_role("row", name=failed_id)).to_contain_text("Rerun")
    assert len(model.requests) == 3
    resume_event = threading.Event()
    model.script(ScriptedResponse("first", resume_event=resume_event))
    get_button(dialog, "Start the retry").click()
    model.wait(lambda: model.active == 1)
    get_button(page, "Stop the retry").click()
    expect(page.get_by_text("The retry starts no more runs")).to_be_visible()
    resume_event.set()
    stopped_notice = page.get_by_role("status").filter(has_text="Stopped the retry of 2 runs")
    expect(stopped_notice).to_contain_text("1 not started")
    page.get_by_text("1 run did not complete").click()
    expect(page.get_by_role("table", name="Runs of the retry")).to_contain_text("Pending")
    get_button(stopped_notice, "Dismiss").click()

    confirm_action(page, "Retry", "Start the retry")
    expect(page.get_by_role("status").filter(has_text="Retried 1 run")).to_contain_text("1 completed")
    get_button(page, "Retry").click()
    get_button(page.get_by_role("dialog", name="Nothing to retry"), "Close").click()
    assert sorted(model.prompts[3:]) == ["failed", "paused"]

    page.goto(f"/#/runs/{other_id}")
    expect(page.get_by_role("alert")).to_contain_text("No step had finished")
    confirm_action(page, "Rerun", "Rerun")
    expect(get_run_status(page)).to_have_text("Completed")


def test_batch_paused_by_person_and_by_row_resumes(page, add_flow, model):
    flow_path = add_flow("pausing", ECHO_FLOW)
    resume_event = threading.Event()
    responses = {"bad": ScriptedResponse("no", status=400), "slow": ScriptedResponse("SLOW", resume_event=resume_event)}
    model.respond = lambda request: responses.pop(request.prompt, "ok")
    page.goto("/#/flows/pausing")
    get_button(page, "Run a table").click()
    dialog = page.get_by_role("dialog")
    table = {"name": "rows.csv", "mimeType": "text/csv", "buffer": b"text\nbad\nslow\nlast\n"}
    dialog.get_by_label("Table", exact=True).set_input_files(table)
    dialog.get_by_text("More options").click()
    dialog.get_by_label("Rows at once").fill("1")
    dialog.get_by_label("If a step fails").select_option(label="pause")
    get_button(page, "Start batch").click()
    model.wait(lambda: "slow" in model.prompts)
    get_button(page, "Pause").click()
    page.get_by_label("Reason").fill("checking the prices")
    get_button(page, "Pause the batch").click()
    expect(dialog).to_have_count(0)
    resume_event.set()
    page.get_by_role("tab", name="Paused").click()
    expect(page.get_by_role("row", name="bad_request")).to_contain_text("Paused")

    page.get_by_role("link", name="Inbox").click()
    batch_row = page.get_by_role("table", name="Paused batches").get_by_role("row", name="checking the prices")
    batch_row.get_by_role("link").click()
    expect(page.locator(".facts")).to_contain_text("Paused bytoken:server")
    flow_path.write_text(flow_path.read_text().replace("{{ inputs.text }}", "{{ inputs.text }} again"))
    get_button(page, "Resume").click()
    dialog.get_by_label("Use the edited flow").check()
    get_button(dialog, "Resume").click()
    expect(page.get_by_role("tab", name="Completed")).to_contain_text("3")
    assert [model.prompts.count(prompt) for prompt in ("bad", "bad again", "slow", "slow again")] == [1, 1, 1, 0]


def test_chat_paused_turn_links_to_its_run(page, api_server, add_flow, model):
    add_flow(
        "assistant",
        """
        inputs: {message: {type: string}}
        nodes: {talk: {type: llm, model: lab, history: use, prompt: "{{ inputs.message }}", on_error: pause}}
        outputs: {reply: "{{ talk.text }}"}
        """,
    )
    model.script(ScriptedResponse("no", status=400), "Hello Ada")
    api_server.run("assistant", {"message": "I am Ada"}, thread="paused-thread")
    page.goto("/#/chat/assistant?thread=paused-thread")
    expect(page.get_by_role("log")).to_contain_text("Paused because talk failed: bad_request")
    page.get_by_role("link", name="Open to resume").click()
    get_button(page, "Resume").click()
    expect(get_run_status(page)).to_have_text("Completed")
    page.go_back()
    expect(page.get_by_role("log")).to_contain_text("Hello Ada")
