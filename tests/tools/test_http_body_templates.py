"""Escaping in templates with macros and blocks, and the encoding of a request's body."""

import pytest

from perdure_activities.runtime.scope import TemplateScope
from perdure_activities.tools.http_requests.request_body import FORM_TYPE, render_body
from perdure_activities.tools.http_requests.url_builder import build_url
from support.web_server import run_web_server

SCOPE = TemplateScope({"text": "a&b"}, ())


@pytest.mark.parametrize(
    "source",
    [
        "{% macro item(x) %}<i>{{ x }}</i>{% endmacro %}{{ item(text) }}",
        "{% macro item(x) %}<i>{{ x | e }}</i>{% endmacro %}{{ item(text) }}",
        "{% macro item() %}<i>{{ caller() }}</i>{% endmacro %}{% call item() %}{{ text }}{% endcall %}",
        "{% set item %}<i>{{ text }}</i>{% endset %}{{ item }}",
        "{% set escaped = text | e %}<i>{{ escaped }}</i>",
        "{% for x in [text] recursive %}<i>{{ x }}</i>{% endfor %}",
        "<i>{% filter lower %}{{ text }}{% endfilter %}</i>",
        "<i>{% autoescape true %}{{ text }}{% endautoescape %}</i>",
    ],
)
def test_value_in_block_escaped_once(source):
    assert render_body(source, SCOPE, "application/xml") == "<i>a&amp;b</i>"


@pytest.mark.parametrize(
    "source",
    [
        "{% set encoded = text | urlencode %}q={{ encoded }}&n=1",
        "{% macro pair(x) %}q={{ x | urlencode }}&{% endmacro %}{{ pair(text) }}n=1",
        "q={{ text | urlencode if text else '' }}&n=1",
    ],
)
def test_encoded_value_not_encoded_twice(source):
    assert render_body(source, SCOPE, FORM_TYPE) == "q=a%26b&n=1"


@pytest.mark.parametrize(
    "block",
    [
        "{% filter lower %}{{ text }}{% endfilter %}",
        "{% macro inner() %}{{ caller() }}{% endmacro %}{% call inner() %}{{ text }}{% endcall %}",
        "{% for x in [text] recursive %}{{ x }}{% endfor %}",
        "{% autoescape true %}{{ text }}{% endautoescape %}",
        "{{ text | safe }}",
    ],
)
def test_value_in_block_cannot_change_url(block):
    segments = TemplateScope({"text": "../admin?x"}, ()).render_segments(f"http://127.0.0.1/items/{block}")
    assert build_url(segments) == "http://127.0.0.1/items/..%2Fadmin%3Fx"


def test_body_encoded_in_declared_charset(client, write_flow):
    with run_web_server() as server:
        headers = "{Content-Type: 'text/plain; charset=ISO-8859-1'}"
        request = f"type: http, method: POST, url: '{server.url}', headers: {headers}, body: 'a {{{{ inputs.text }}}}'"
        flow = write_flow(f"inputs: {{text: {{type: string}}}}\nnodes: {{send: {{{request}}}}}")
        assert client.run(flow, {"text": "café"}).status == "completed"
        assert client.run(flow, {"text": "日本"}).error.type == "invalid_input"
    assert [request.body for request in server.requests] == [b"a caf\xe9"]


@pytest.mark.parametrize("field", ["json", "query"])
def test_file_in_json_or_query_rejected(client, write_flow, tmp_path, field):
    (tmp_path / "report.txt").write_text("text")
    with run_web_server() as server:
        request = f"type: http, method: POST, url: '{server.url}', {field}: {{upload: '{{{{ inputs.report }}}}'}}"
        flow = write_flow(f"inputs: {{report: {{type: file}}}}\nnodes: {{send: {{{request}}}}}")
        assert client.run(flow, {"report": tmp_path / "report.txt"}).error.type == "invalid_input"
    assert server.requests == []
