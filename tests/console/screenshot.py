"""Creates docs/images/console.png from a real run with a scripted model, while the response is streaming.

PYTHONPATH=tests python -m console.screenshot
"""

import shutil
import tempfile
import threading
from pathlib import Path

from playwright.sync_api import sync_playwright

from perdure_worker.embedded import temporal_server
from support.api_server import ApiServer, get_button
from support.flows import write_flow_file
from support.model_server import ModelServer, ScriptedResponse

SCREENSHOT_PATH = Path(__file__).parents[2] / "docs/images/console.png"
FLOW = """
    inputs: {ticket: {type: string}}
    models: {lab: {model: lab/small, price: {input: 1.25, output: 10}}}
    tools:
      refund:
        description: Refund an order.
        parameters: {type: object, properties: {order: {type: string}, amount: {type: number}}}
        approve: true
        run: {type: set, value: "Refunded {{ args.amount }}"}
    nodes:
      classify: {type: llm, model: lab, prompt: "Classify: {{ inputs.ticket }}", schema_from: route}
      customer: {type: shell, command: [echo, Dana]}
      route: {type: branch, source: "{{ classify.data }}", cases: {billing: {field: topic, op: equals, value: billing}}}
      billing:
        type: llm
        model: lab
        when: route.billing
        prompt: "{{ customer.text }} wrote: {{ inputs.ticket }}"
        tools: [refund]
      technical: {type: llm, model: lab, when: route.otherwise, prompt: "{{ inputs.ticket }}"}
      case: {type: merge, contexts: ["{{ billing.context }}", "{{ technical.context }}"]}
"""
THOUGHT = "The order was paid twice and the refund was approved. Confirm it, and say when the money arrives."
REPLY = """Hi Dana,

Sorry about the double charge. I found **two payments** for order `A-1042` and have refunded the second.

| Payment | Amount | State |
|---|--:|---|
| 3 January, 09:14 | $49.00 | kept |
| 3 January, 09:15 | $49.00 | refunded |

What happens next:

- The money reaches your card in 3 to 5 days.
- Your subscription carries on as before.

If it has not arrived by """


def take_screenshot(api_server: ApiServer, model: ModelServer) -> None:
    fragments = ScriptedResponse(REPLY).fragments
    model.script(
        ScriptedResponse('{"topic": "billing"}', delay_seconds=0.8, usage=(120, 8)),
        ScriptedResponse(
            tool_calls=[("refund", {"order": "A-1042", "amount": 49})], delay_seconds=0.6, usage=(410, 32)
        ),
        ScriptedResponse(
            [*fragments, "Friday"],
            thought=THOUGHT,
            event_interval_seconds=0.01,
            resume_event=threading.Event(),
            pause_after_fragments=len(fragments),
        ),
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=1.5)
        page.goto(api_server.link)
        page.get_by_role("link", name="support").click()
        page.get_by_label("ticket").fill("I was charged twice for order A-1042.")
        get_button(page, "Start run").click()
        get_button(page, "Approve").click()
        page.get_by_text("arrived by").wait_for()
        page.locator("[data-node=billing]").click()
        page.get_by_role("treeitem", name="refund").wait_for()
        page.screenshot(path=SCREENSHOT_PATH, animations="disabled")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ModelServer() as model:
        home = Path(scratch, "home")
        flow = write_flow_file(Path(scratch, "flows/support.yaml"), FLOW, model)
        try:
            with ApiServer(flow.parent, PERDURE_HOME=home) as served:
                take_screenshot(served, model)
        finally:
            temporal_server.stop_server(home)
