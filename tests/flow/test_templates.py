"""Rendering of templates."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import StepError
from perdure_activities.runtime.scope import TemplateScope
from perdure_flow.templates.jinja_environment import NodeOutputs
from perdure_flow.templates.template import expand_positional_references

VARIABLES = {
    "a": NodeOutputs(text="hi", data={"items": [1, 2], "keys": "mine", "none": None, "flag": True}),
    "plain": {"x": 1},
    "skipped": None,
    "hostile": "{{ 6 * 7 }} ${1}",
}


def render(source, **variables):
    return TemplateScope(VARIABLES, {"optional"}, variables).render(source)


@pytest.mark.parametrize(
    ("source", "value"),
    [
        (" {{ a.data.items }}\n", [1, 2]),
        ("{{ a.data.keys }}", "mine"),
        ("{{ plain.keys() }}", ["x"]),
        ("{{ plain.items | default('absent') }}", "absent"),
        ("{{ a.text.upper() }}", "HI"),
        ("{% for key, _ in a.data.items() %}{{ key }} {% endfor %}", "items keys none flag "),
        ("{{ '%d' % a.data.keys() | length }}", "4"),
        ("{% for n in a.data.items %}{{ n }}{{ ', ' if not loop.last }}{% endfor %}", "1, 2"),
        ("{{ 'item' ~ ('s' if plain.x > 1) }}", "item"),
        ("{{ 'set' if skipped }}", None),
        ("is {{ a.data.items }} {{ plain }} {{ a.data.flag }}", 'is [1, 2] {"x": 1} true'),
        ("{{ 'is ' ~ plain ~ a.data.flag }}", 'is {"x": 1}true'),
        ("{{ skipped.data.deep[0] }}", None),
        ("{{ a.thought }}", None),
        ("{{ a.data.optional.deep }}", None),
        ("{{ skipped.text or a.text }}", "hi"),
        ("x{{ skipped.text | default('d') }}{{ a.data.none | default('e') }}", "xde"),
        (
            "{{ [a.data.none is none, skipped.x == none, a.data.none != none, a.text is defined] }}",
            [True, True, False, True],
        ),
        ("{{ a.data.items | map('string') }}", ["1", "2"]),
        ("{{ hostile }}!", "{{ 6 * 7 }} ${1}!"),
        ("{% for n in a.data.items %}{{ n }},{% endfor %}", "1,2,"),
        ("{{ '{\"n\": 1}' | fromjson }}", {"n": 1}),
        ("{{ '12' | int + '0.5' | float }}", 12.5),
        ("{{ '5' }}", "5"),
        ("x{{ 1 + 1 }}", "x2"),
        ("text\n", "text\n"),
    ],
)
def test_render_returns_expected_value(source, value):
    assert render(source) == value


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x {{ skipped.text }}", "'text' is null"),
        ("x {{ a.data.none }}", "'none' is null"),
        ("{{ 'x' ~ skipped }}", "null"),
        ("{{ a.data.none | upper }}", "null"),
        ("{{ [1, none] | join }}", "null"),
        ("{{ a.data.flg }}", "no 'flg'; did you mean 'flag'"),
        ("{{ 'many' | int }}", "not a number"),
        ("{{ a.text.__class__ }}", "__class__"),
        ("{{ a.data.items.append(3) }}", "unsafe"),
        ("{{ range.__globals__.x }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_render_failure_raises_template_error(source, message):
    with pytest.raises(StepError, match=message) as exc_info:
        render(source)
    assert exc_info.value.type == "template"


def test_segments_mark_interpolated_values():
    assert TemplateScope(VARIABLES, ()).render_segments("/a/{{ 1 + 1 }}?{{ a.text }}") == [
        ("/a/", False),
        ("2", True),
        ("?", False),
        ("hi", True),
    ]
    assert TemplateScope(VARIABLES, ()).render_text(" {{ 2 }} ") == "2"


def test_vars_read_earlier_vars_and_render_lazily():
    variables = {"a": "{{ a.text }}", "loud": "{{ a | upper }}"}
    assert render("{{ loud }} {{ vars.a }}", **variables) == "HI hi"
    assert render("{{ a }}", **variables, broken="x {{ skipped.text }}") == "hi"


def test_positional_references_read_after_nodes():
    assert render(expand_positional_references("${1} costs $${1}", ["a"])) == "hi costs ${1}"
    assert expand_positional_references("${1}", []) == "${1}"


@settings(derandomize=True, max_examples=200, database=None)
@given(st.text(alphabet="{}%#$1 '\"\\\r\n<&a"))
def test_interpolated_value_not_rendered_again(text):
    scope = TemplateScope({"v": text}, (), {"w": "{{ v }}"})
    assert scope.render(["{{ w }}", "<{{ w }}>"]) == [text, f"<{text}>"]
