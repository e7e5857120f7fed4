"""A form shows every value that it sends, changes only what was edited, and stores no secret."""

import json
import subprocess

from playwright.sync_api import expect

from support.api_server import assert_rejected, get_button, get_run_status
from support.model_server import ScriptedResponse

ORDER_FLOW = """
    tools:
      order:
        description: Order items.
        parameters:
          type: object
          properties:
            note: {type: string}
            lines:
              type: array
              items:
                type: object
                properties:
                  sku: {type: string}
                  parts: {type: array, items: {type: object, properties: {name: {type: string}}}}
        approve: true
        run: {type: set, value: "{{ args }}"}
    nodes: {agent: {type: llm, model: lab, prompt: Help, tools: [order]}}
"""


def test_undeclared_arguments_shown_and_preserved_by_edit(page, api_server, add_flow, model):
    add_flow("order", ORDER_FLOW)
    unchanged_line = {
        "sku": "B2",
        "ship_to": "elsewhere",
        "price": 5.0,
        "coupon": None,
        "__proto__": {"rate": 1.0},
        "parts": [{"name": "bolt", "is_free": True}],
    }
    arguments = {"note": "one\r\ntwo", "lines": [{"sku": "A1", "gift": 7}, unchanged_line], "rush": "yes"}
    model.script(ScriptedResponse(tool_calls=[("order", arguments)]), "Done")
    run_id = api_server.run("order")["id"]
    page.get_by_role("link", name="Inbox").click()
    card = page.get_by_role("article", name="Call order?")
    for name, value in {"gift": "7", "ship_to": "elsewhere", "price": "5.0", "rush": "yes"}.items():
        expect(card.get_by_role("textbox", name=name)).to_have_value(value)
    expect(card.get_by_role("switch", name="is_free")).to_be_checked()
    expect(card.locator("label", has_text="coupon")).to_contain_text("null")

    get_button(card, "Remove lines 1").click()
    expect(card.get_by_role("textbox", name="gift")).to_have_count(0)
    card.get_by_role("textbox", name="sku").fill("C3")
    card.get_by_role("textbox", name="note").fill("one\nthree")
    get_button(card, "Add to lines").click()
    card.get_by_role("textbox", name="sku").last.fill("D4")
    get_button(card, "Approve with edits").click()
    model.wait(2)
    expected = {"note": "one\r\nthree", "lines": [{**unchanged_line, "sku": "C3"}, {"sku": "D4"}], "rush": "yes"}
    steps = api_server.http.get(f"/api/runs/{run_id}/steps").json()
    (sent_arguments,) = (step["output"]["value"] for path, step in steps.items() if path.endswith(".order"))
    # Compared as text, because 5.0 == 5.
    assert json.dumps(sent_arguments, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_secret_input_masked_and_not_refilled(page, api_server, add_flow, model):
    add_flow(
        "login",
        """
        inputs: {message: {type: string}, password: {type: string, secret: true}}
        nodes:
          check: {type: shell, script: 'test "$PASSWORD" = correct-staple', env: {PASSWORD: "{{ inputs.password }}"}}
          talk: {type: llm, model: lab, history: use, prompt: "{{ inputs.message }}"}
        outputs: {reply: "{{ talk.text }}"}
        """,
    )
    page.goto("/#/flows/login")
    password = page.get_by_label("password")
    expect(password).to_have_attribute("type", "password")
    page.get_by_label("message").fill("hello")
    password.fill("correct-staple")
    get_button(page, "Start run").click()
    expect(get_run_status(page)).to_have_text("Completed")
    page.go_back()
    expect(page.get_by_label("message")).to_have_value("hello")
    expect(password).to_have_value("")

    page.goto("/#/chat/login")
    password.fill("correct-staple")
    page.get_by_label("Message", exact=True).fill("again")
    get_button(page, "Send").click()
    expect(get_button(page, "Copy the reply")).to_be_visible()
    expect(password).to_have_value("")
    assert "correct-staple" not in page.evaluate("JSON.stringify([localStorage, sessionStorage, location.href])")


SECRET_FLOW = """
    inputs: {key: {type: string, secret: true}}
    nodes: {count: {type: shell, command: [wc, -l], stdin: "{{ inputs.key }}"}}
    outputs: {line_count: "{{ count.text | int }}"}
"""


def test_pasted_secret_keeps_line_breaks(page, api_server, add_flow):
    add_flow("pasted", SECRET_FLOW)
    page.context.grant_permissions(["clipboard-write"])
    page.goto("/#/flows/pasted")
    page.locator("input[type=password]").click()
    page.evaluate("(text) => navigator.clipboard.writeText(text)", "made-up\nprivate\nkey\n")
    page.keyboard.press("ControlOrMeta+V")
    get_button(page, "Start run").click()
    expect(get_run_status(page)).to_have_text("Completed")
    run_id = page.url.rpartition("/")[2]
    assert api_server.http.get(f"/api/runs/{run_id}").json()["outputs"] == {"line_count": 3}


def test_table_with_secret_column_not_stored(page, api_server, add_flow, shared_home):
    add_flow("keys", SECRET_FLOW)
    page.goto("/#/flows/keys")
    get_button(page, "Run a table").click()
    table = {"name": "rows.csv", "mimeType": "text/csv", "buffer": b"key\nmade-up-cell\n"}
    page.get_by_label("Table", exact=True).set_input_files(table)
    get_button(page, "Start batch").click()
    expect(page.get_by_role("tab", name="Completed")).to_contain_text("1")
    # Closing a database file in this process would release its SQLite locks.
    assert subprocess.run(["grep", "-rqF", "--include=*.db*", "made-up-cell", shared_home]).returncode == 1
    upload = api_server.http.post("/api/files?name=rows.csv", content="key\nother\n").json()
    assert "is secret" in assert_rejected(
        api_server.http.post("/api/batches", json={"flow": "keys", "table": upload}), 422, "table"
    )


def test_long_argument_field_does_not_scroll(page, api_server, add_flow, model):
    add_flow("padded", ORDER_FLOW)
    model.script(ScriptedResponse(tool_calls=[("order", {"note": "ls" + "\n" * 100 + "echo last"})]))
    api_server.run("padded")
    page.get_by_role("link", name="Inbox").click()
    assert page.get_by_role("textbox", name="note").evaluate("(field) => field.scrollHeight <= field.clientHeight")
