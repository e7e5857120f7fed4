"""A model's output is displayed, and is never executed or used to fetch a URL."""

from playwright.sync_api import expect

from support.api_server import get_button
from support.model_server import ScriptedResponse
from support.web_server import run_web_server

FLOW = """
    inputs: {message: {type: string}}
    nodes:
      talk: {type: llm, model: lab, history: use, prompt: "{{ inputs.message }}"}
      review: {type: approval, message: "{{ talk.text }}"}
    outputs: {reply: "{{ talk.text }}"}
"""
MARKUP = """
<script>window.ran = true</script> <img src="SITE/tag.png" onerror="window.ran = true">
<iframe src="SITE/frame"></iframe> <style>@import "SITE/style.css";</style>

![chart](SITE/chart.png) ![again][named] ![inline](data:image/svg+xml,x)
[click](javascript:window.ran=true) [page](SITE/page) **The end**

[named]: SITE/named.png
"""


def test_model_html_rendered_as_text_on_every_page(page_without_csp, api_server, add_flow, model):
    page = page_without_csp
    add_flow("markup", FLOW)

    def assert_markup_is_text():
        expect(page.get_by_text("<script>window.ran = true</script>").first).to_be_visible()
        assert page.locator("main").locator("img, script, iframe, style, [href^=javascript]").count() == 0
        assert page.evaluate("window.ran") is None

    with run_web_server() as web_server:
        text = MARKUP.replace("SITE", web_server.url)
        model.script(ScriptedResponse(text, thought=text))
        run_id = api_server.run("markup", {"message": text}, thread="markup")["id"]
        headings = {"inbox": "Inbox", f"runs/{run_id}?node=talk": "markup", "chat/markup?thread=markup": "Chat"}
        for route, heading in headings.items():
            page.goto(f"/#/{route}")
            expect(page.get_by_role("heading", level=1)).to_have_text(heading)
            assert_markup_is_text()
        get_button(page, "Approve").click()
        expect(get_button(page, "Copy the reply")).to_be_visible()
        expect(page.locator(".markdown strong")).to_have_text("The end")
        expect(page.get_by_role("link", name="[image: chart]")).to_have_attribute("href", f"{web_server.url}/chart.png")
        page.get_by_text("Thought").click()
        assert_markup_is_text()
        page.get_by_role("link", name="Open run").click()
        expect(get_button(page, "Copy reply")).to_be_visible()
        assert_markup_is_text()
    assert web_server.requests == []


LITERAL_TEXT = "2*3*4 in __init__.py"


def test_only_model_prose_rendered_as_markdown(page, api_server, add_flow, model):
    add_flow(
        "parts/inner",
        "nodes: {talk: {type: llm, model: lab, prompt: '**nested**'}}\noutputs: {text: '{{ talk.text }}'}",
    )
    add_flow(
        "literal",
        """
        inputs: {message: {type: string}}
        nodes:
          talk: {type: llm, model: lab, history: use, prompt: "**direct**"}
          extract: {type: llm, model: lab, format: json, prompt: '{"formula": "{{ inputs.message }}"}'}
          inner: {type: flow, file: parts/inner.yaml}
        outputs:
          reply: "{{ inputs.message }}"
          formula: "{{ extract.data.formula }}"
          direct: "{{ talk.text }}"
          nested: "{{ inner.text }}"
        """,
    )
    run_id = api_server.run("literal", {"message": LITERAL_TEXT}, thread="literal")["id"]
    page.goto(f"/#/runs/{run_id}")
    expect(page.locator(".markdown strong")).to_have_text(["direct", "nested"])
    expect(page.get_by_text(LITERAL_TEXT, exact=True)).to_have_count(2)
    page.goto(f"/#/runs/{run_id}?node=extract")
    expect(page.get_by_text(f'{{"formula": "{LITERAL_TEXT}"}}')).to_be_visible()
    page.goto("/#/chat/literal?thread=literal")
    expect(get_button(page, "Copy the reply")).to_be_visible()
    expect(page.get_by_role("log").get_by_text(LITERAL_TEXT, exact=True)).to_have_count(2)
