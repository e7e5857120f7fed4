import csv
import threading

from playwright.sync_api import expect

from support.api_server import get_button, get_run_status
from support.model_server import ScriptedResponse

CHAT_FLOW = """
    inputs: {message: {type: string}}
    nodes: {talk: {type: llm, model: lab, history: use, prompt: "{{ inputs.message }}"}}
    outputs: {reply: "{{ talk.text }}"}
"""
ECHO_FLOW = """
    inputs: {text: {type: string}}
    nodes: {say: {type: llm, model: lab, prompt: "{{ inputs.text }}"}}
    outputs: {said: "{{ say.text }}"}
"""


def test_token_removed_from_url_and_wrong_token_rejected(page, api_server):
    assert api_server.token not in page.url
    get_button(page, "Sign out").click()
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.get_by_label("Token").fill(api_server.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Flows", exact=True)).to_be_visible()


def test_form_sends_typed_inputs(page, api_server, add_flow):
    add_flow(
        "typed",
        """
        inputs:
          count: {type: integer}
          tone: {enum: [warm, cool]}
          urgent: {type: boolean, default: false}
          tags: {type: array, items: {type: string}, default: []}
          extra: {type: object}
          paper: {type: file}
        nodes: {keep: {type: set, value: 1}}
        """,
    )
    page.goto("/#/flows/typed")
    page.get_by_label("count").fill("12")
    page.get_by_label("tone").select_option(label="cool")
    page.get_by_label("urgent").check()
    get_button(page, "Add to tags").click()
    page.get_by_role("textbox", name="tags 1").fill("007")
    page.get_by_label("extra").fill('{"a": [1]}')
    page.get_by_label("paper").set_input_files({"name": "é.txt", "mimeType": "text/plain", "buffer": b"words"})
    get_button(page, "Start run").click()
    expect(get_run_status(page)).to_have_text("Completed")
    inputs = api_server.http.get(f"/api/runs/{page.url.rpartition('/')[2]}").json()["inputs"]
    assert inputs.pop("paper")["name"] == "é.txt"
    assert inputs == {"count": 12, "tone": "cool", "urgent": True, "tags": ["007"], "extra": {"a": [1]}}
    with page.expect_download() as download:
        get_button(page, "Download é.txt").click()
    assert download.value.path().read_bytes() == b"words"


def test_chat_streams_and_keeps_history_after_reload(page, add_flow, model):
    add_flow("bot", CHAT_FLOW)
    resume_event = threading.Event()
    model.script(ScriptedResponse("Hello there Ada", resume_event=resume_event, pause_after_fragments=1), "You are Ada")
    page.get_by_role("link", name="Chat", exact=True).click()
    message_field = page.get_by_role("textbox", name="Message")
    log = page.get_by_role("log")
    message_field.fill("I am Ada")
    message_field.press("Enter")
    expect(log).to_contain_text("Hello")
    expect(get_button(page, "Stop")).to_be_visible()
    resume_event.set()
    expect(get_button(page, "Send")).to_be_visible()
    message_field.fill("Who am I?")
    message_field.press("Enter")
    expect(get_button(page, "Copy the reply")).to_have_count(2)
    assert [message["content"] for message in model.requests[1].messages] == [
        "I am Ada",
        "Hello there Ada",
        "Who am I?",
    ]
    page.reload()
    expect(log.get_by_role("article")).to_contain_text(["Hello there Ada", "You are Ada"])
    expect(page.get_by_role("navigation", name="Threads")).to_contain_text("2 turns")


def test_batch_progress_retry_and_download(page, add_flow, model):
    add_flow("rows", ECHO_FLOW)
    resume_event = threading.Event()
    responses = {
        "bad": ScriptedResponse("not this one", status=400),
        "slow": ScriptedResponse("SLOW", resume_event=resume_event),
    }
    model.respond = lambda request: responses.get(request.prompt, request.prompt.upper())
    page.goto("/#/flows/rows")
    get_button(page, "Run a table").click()
    table = {"name": "rows.csv", "mimeType": "text/csv", "buffer": b"text\ngood\nbad\nslow\n"}
    page.get_by_label("Table", exact=True).set_input_files(table)
    get_button(page, "Start batch").click()
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "2")
    page.get_by_role("tab", name="Failed").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody tr")).to_contain_text("not this one")
    resume_event.set()
    del responses["bad"]
    get_button(page, "Retry").click()
    get_button(page.get_by_role("dialog"), "Retry").click()
    expect(page.get_by_role("tab", name="Completed")).to_contain_text("3")
    get_button(page, "Download").click()
    with page.expect_download() as download:
        get_button(page.get_by_role("dialog"), "Download").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [row["said"] for row in rows] == ["GOOD", "BAD", "SLOW"]
    assert sorted(model.prompts) == ["bad", "bad", "good", "slow"]


def test_invalid_flow_shows_validation_errors(page, add_flow):
    add_flow("broken", "nodes: {say: {type: llm, model: lab, prompt: '{{ nobody.text }}'}}")
    page.goto("/#/flows/broken")
    expect(page.get_by_role("alert")).to_contain_text("broken.yaml:1")
    expect(page.get_by_role("alert")).to_contain_text("nobody")


def test_pages_fit_phone_width(page, api_server, add_flow):
    add_flow("slim", CHAT_FLOW)
    run_id = api_server.run("slim", {"message": "x" * 300}, thread="slim")["id"]
    page.set_viewport_size({"width": 360, "height": 700})
    selectors_by_route = {
        "flows": ".card",
        "flows/slim": ".node",
        "runs": "tbody tr",
        f"runs/{run_id}?node=talk": ".markdown",
        "chat/slim?thread=slim": ".markdown",
    }
    for route, selector in selectors_by_route.items():
        # Without a page in between, the selector could match the previous route's element.
        page.goto("/#/missing")
        expect(page.get_by_role("heading", name="Not found")).to_be_visible()
        page.goto(f"/#/{route}")
        expect(page.locator(selector).first).to_be_visible()
        assert page.locator("html, main, .table").evaluate_all("all => all.every(e => e.scrollWidth <= 360)"), route
