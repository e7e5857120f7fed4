"""The bodies of the `http` node's requests and responses."""

import gzip
import json
from email import message_from_bytes
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from perdure_activities.runtime.scope import TemplateScope
from perdure_activities.tools.http_requests.request_body import FORM_TYPE, render_body
from perdure_activities.tools.http_requests.response_body import decode_text, identify_file, parse_json
from perdure_flow.definition.inputs import create_file_value
from perdure_flow.errors import StepError
from support.web_server import run_web_server

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256))
FRAGMENTS = [*"&+=% \"'\\<>]\r\n\t:,é😀a1", "]]>", "&amp;", "{{ 1 }}"]


def render_template(source, content_type, **values):
    return render_body(source, TemplateScope(values, ()), content_type)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
@example("R&D is up 5+2")
def test_value_round_trips_in_form_json_and_xml(text):
    form = render_template("to=team&a={{ t }}&b={{ t | urlencode }}", f"{FORM_TYPE}; charset=utf-8", t=text)
    assert parse_qsl(form, keep_blank_values=True) == [("to", "team"), ("a", text), ("b", text)]

    source = '{"a\\"": "<{{ t }}>", "b": {{ t | tojson }}, "c": {{ "x" ~ t }}, "d": {{ [t] }} }'
    data = json.loads(render_template(source, "application/vnd.api+JSON", t=text))
    assert data == {'a"': f"<{text}>", "b": text, "c": f"x{text}", "d": [text]}

    xml = render_template(
        '<m a="{{ t }}"><b>{{ t }}</b><c><![CDATA[<{{ t }}{{ t }}>]]></c>{{ t }}</m>', "text/xml", t=text
    )
    root = ElementTree.fromstring(xml)
    assert [root.get("a"), root[0].text or "", root[1].text, root[1].tail or ""] == [text, text, f"<{text * 2}>", text]


@pytest.mark.parametrize(
    ("source", "content_type", "expected"),
    [
        ("<a>{{ t | e }}{{ t | safe -}} </a>", "application/soap+xml", "<a>&lt;b/&gt;<b/></a>"),
        ("{% raw %}{{ t | e }}{% endraw %}", "text/xml", "{{ t | e }}"),
        ("Hello {{ t }}", "text/plain", "Hello <b/>"),
        ("[{{ ids | join(',') }}]", "application/json", "[1,2]"),
        ("[{% for i in ids %}{{ i }}{{ '' if loop.last else ',' }}{% endfor %}]", "application/json", "[1,2]"),
        ("""{"n": {{ '1, "admin": true' }} }""", "application/json", '{"n": "1, \\"admin\\": true" }'),
    ],
)
def test_preformatted_text_not_escaped(source, content_type, expected):
    assert render_template(source, content_type, t="<b/>", ids=[1, 2]) == expected


@pytest.mark.parametrize(
    ("content_type", "value", "expected"),
    [
        ("text/xml", "\x1b[0m", "U.001B"),
        ("multipart/form-data; boundary=edge", "\r\n--edge--", "boundary"),
        ("text/plain", create_file_value(PNG, "a.png"), "a file cannot be a part"),
    ],
)
def test_unrepresentable_value_rejected(content_type, value, expected):
    with pytest.raises(StepError, match=expected):
        render_template("a {{ value }}", content_type, value=value)


@pytest.mark.parametrize(
    ("content_type", "text", "encoding"),
    [
        ("text/html", '<meta charset="Shift_JIS">日本語①', "cp932"),
        ("", '<meta charset="Shift_JIS">日本語', "cp932"),
        ("text/html; charset=gb2312", "朱镕基", "gbk"),
        ("text/plain; charset=ISO-8859-1", "“5 €”", "cp1252"),
        ("application/rss+xml", '<?xml version="1.0" encoding="windows-1251"?><a>Привет</a>', "cp1251"),
        ("text/csv; charset=iso-8859-1", "é", "utf-8-sig"),
        ("text/csv", "a,é", "utf-16"),
        ("text/plain; charset=unknown", "é", "utf-8"),
        ("application/json", '["<meta charset=gbk>é"]', "utf-8"),
        ("text/markdown", "`<meta charset=gbk>` é", "utf-8"),
        ("application/octet-stream", "é", "utf-8"),
        ("text/plain", "a\0b", "utf-8"),
    ],
)
def test_text_encoding_detection(content_type, text, encoding):
    assert decode_text(text.encode(encoding), {"content-type": content_type}) == text


@pytest.mark.parametrize(
    ("content", "content_type", "disposition", "expected"),
    [
        (PNG, "image/png", "", ("a b.png", "image/png")),
        (PNG, "text/html; charset=utf-8", "", ("a b.png", "image/png")),
        (PNG, "", "attachment; filename*=UTF-8''%C3%A9.png", ("é.png", "image/png")),
        (b"%PDF-1.4\n", "application/octet-stream", "inline; filename=../../x.pdf", ("x.pdf", "application/pdf")),
        (gzip.compress(b"a", mtime=0), "application/gzip", 'inline; filename="a.gz"', ("a.gz", "application/gzip")),
    ],
    ids=["labelled", "mislabelled", "unlabelled", "ascii", "archive"],
)
def test_binary_body_identified_as_file(content, content_type, disposition, expected):
    headers = {"content-type": content_type, "content-disposition": disposition}
    assert decode_text(content, headers) is None
    assert identify_file(content, headers, "/files/a%20b") == expected


def test_parse_json_drops_unstorable_values():
    assert parse_json(r'{"\udc00": ["\ud83d", "\ud83d\ude00", NaN, 1e999]}') == {"\ufffd": ["\ufffd", "😀", None, None]}
    assert parse_json("[" * 300 + "]" * 300) is None


def test_downloaded_file_uploaded_as_bytes(client, write_flow):
    def respond(request):
        if request.method == "GET":
            return 200, {"Content-Type": "image/png"}, PNG
        return 200, {}, b"[" * 128 + b"]" * 128 if request.path == "/deep" else rb'{"name": "\ud83d"}'

    flow = write_flow("""
        inputs: {base: {type: string}, text: {default: R&D is up 5+2}}
        nodes:
          get: {type: http, url: "{{ inputs.base }}/logo"}
          put: {type: http, method: PUT, url: "{{ inputs.base }}/put", body: "{{ get.file }}"}
          deep: {type: http, method: POST, url: "{{ inputs.base }}/deep"}
          form: {type: http, method: POST, url: "{{ inputs.base }}/form", form: {a: ["{{ inputs.text }}", 1], b: null}}
          text:
            type: http
            method: POST
            url: "{{ inputs.base }}/text"
            headers: {content-type: application/x-www-form-urlencoded}
            body: "a={{ inputs.text }}&a=1"
          parts:
            type: http
            method: POST
            url: "{{ inputs.base }}/parts"
            multipart: {note: "{{ inputs.text }}", upload: "{{ get.file }}"}
        outputs: {file: "{{ get.file }}", others: ["{{ get.text }}", "{{ put.file }}", "{{ put.data.name }}"]}
    """)
    with run_web_server(respond) as web:
        record = client.run(flow, {"base": web.url})
    assert record.outputs == {"file": create_file_value(PNG, "logo.png"), "others": ["", None, "\ufffd"]}, record.error
    sent_by_path = {request.path: (request.headers["Content-Type"], request.body) for request in web.requests}
    assert sent_by_path["/put"] == ("image/png", PNG)
    assert sent_by_path["/form"] == sent_by_path["/text"] == (FORM_TYPE, b"a=R%26D+is+up+5%2B2&a=1")
    content_type, body = sent_by_path["/parts"]
    parts = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body).get_payload()
    actual = [(part.get_filename(), part.get_payload(decode=True)) for part in parts]
    assert actual == [(None, b"R&D is up 5+2"), ("logo.png", PNG)]
