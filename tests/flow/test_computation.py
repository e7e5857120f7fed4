"""No template, schema or pattern blocks the event loop, and large legitimate work still succeeds."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perdure
from perdure_activities.runtime.scope import TemplateScope
from perdure_flow.errors import StepError
from perdure_flow.isolation import helper_process
from perdure_flow.isolation.computation import call_suspendable, run_isolated, run_suspendable
from perdure_flow.isolation.patterns import search_pattern, validate_pattern
from perdure_flow.schemas.validation import validate_schema, validate_value
from perdure_flow.templates import template
from perdure_flow.templates.jinja_environment import jinja_environment

ROWS = [{"id": index, "name": f"row {index}"} for index in range(100_000)]
VARIABLES = {"rows": ROWS, "some": ROWS[:3000], "few": ROWS[:3], "text": "a" * 1_000_000, "nothing": None}
NESTED_LOOPS = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"


def render(source, **variables):
    return TemplateScope(VARIABLES, (), variables).render(source)


def build_exponential_schema(depth, **keywords):
    levels = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2, **keywords} for level in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": {**levels, f"d{depth}": {"type": "string"}}}


def assert_limit_without_blocking(function):
    """Assert that `function` fails with `limit`, and that a task which starts after it runs before that failure."""
    events = []

    async def run_function():
        with pytest.raises(StepError) as exc_info:
            await run_suspendable(call_suspendable(function), lambda: 0.1)
        events.append(exc_info.value.type)

    async def run_other_task():
        events.append("other task")

    async def main():
        await asyncio.gather(run_function(), run_other_task())

    asyncio.run(main())
    assert events == ["other task", "limit"]


@pytest.mark.parametrize(
    "source",
    [
        NESTED_LOOPS,
        "{% for a in range(100000) %}{% for b in range(100000) if false %}{% endfor %}{% endfor %}",
        "{% for a in range(100000) %}{{ text }}{% endfor %}",
        "{% for a in some %}{% for b in some %}{{ b in some }}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(a='a') %}{% for i in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
        "{% set a = 'a' %}" + "{% set a = a + a %}" * 60,
        "{% set a = 1 %}{% set b = 1 %}" + "{% set a = [a, a] %}{% set b = [b, b] %}" * 60 + "{{ a == b }}",
        "{% set a = 9999 %}" + "{% set a = a * a %}" * 60,
        "constant {{ 'a' | center(99999999999) }}",
        "{{ '%99999999999s' % 1 }}",
        "{{ '{:99999999999}'.format(1) }}",
        "{{ text | replace('', text) }}",
        "{{ text.replace('a', text) }}",
        "{{ range(100000) | join(text) }}",
        "{{ some | map('string') | join(text) }}",
        "{{ few | map('string') | map('center', 99999999999) | list }}",
        "{{ [1] | batch(99999999999, 0) | list }}",
        "{{ 1 | round(999999999, 'ceil') }}",
        "{{ [text] * 1000000 }}",
    ],
    ids=lambda source: source[:60],
)
def test_runaway_template_fails_without_blocking(source):
    assert_limit_without_blocking(lambda: render(source))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": r"^(?=a)(\w+\s?)*\1$"}, "a" * 60 + "!"),
        ({"not": {"patternProperties": {r"^(?=a)(\w+\s?)*\1$": False}}}, {"a" * 60 + "!": 1}),
        (build_exponential_schema(50), 1),
        (build_exponential_schema(50, unevaluatedProperties=False), {}),
    ],
)
def test_runaway_schema_fails_without_blocking(schema, value):
    assert_limit_without_blocking(lambda: validate_value(schema, value))


@pytest.mark.parametrize("pattern", ["^(a|a)+$", "((a{1000}){1000}){1000}"])
def test_runaway_pattern_fails_without_blocking(pattern):
    assert_limit_without_blocking(lambda: search_pattern(pattern, "a" * 60 + "!"))


def test_linear_schema_pattern_completes():
    [(_, message)] = validate_value({"pattern": r"^(\w+\s?)*$"}, "a sentence of some words " * 40 + "!")
    assert "does not match" in message


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ 'a' | center(99999999999) }}", "1 GB of memory"),
        ("{{ [text] * 1000000 }}", "100 MB for its result"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
        ("{{ 'a' * 10 ** 10 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
    ],
)
def test_limit_error_names_limit(source, message):
    with pytest.raises(StepError, match=message) as exc_info:
        render(source)
    assert exc_info.value.type == "limit"


def test_cpu_limit_applies_to_native_code():
    with pytest.raises(StepError, match=r"the sum exceeded the limit of 0\.1 s of CPU time"):
        run_isolated(sum, range(10**15), key="sum", subject="the sum", cpu_seconds=0.1)


def test_cancellation_kills_helper_process():
    async def main():
        process_id = await call_suspendable(lambda: run_isolated(os.getpid, key="sleep", subject="getpid"))
        sleep = call_suspendable(lambda: run_isolated(time.sleep, 600, key="sleep", subject="sleep"))
        task = asyncio.create_task(sleep)
        while process_id in [process.pid for process in helper_process._idle_processes]:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        return process_id

    process_id = asyncio.run(main())
    # A job that is cancelled before it has sent its call releases the process, which is then stopped too.
    while psutil.pid_exists(process_id):
        time.sleep(0.01)


def test_large_template_and_validation_succeed():
    lines = render("{% for row in rows %}{{ row.id }}: {{ row.name | upper }}\n{% endfor %}").splitlines()
    assert (len(lines), lines[-1]) == (100_000, "99999: ROW 99999")
    schema = {"uniqueItems": True, "items": {"properties": {"name": {"pattern": r"^row \d+$"}}}}
    assert list(validate_value(schema, ROWS)) == []
    assert [key_path for key_path, _ in validate_value(schema, [*ROWS, {"name": "x"}])] == [(100_000, "name")]


def test_cheap_computation_starts_no_process(monkeypatch):
    monkeypatch.setattr(helper_process.HelperJob, "__init__", None)
    source = "{% for row in few | sort(attribute='name') %}{{ loop.index }}. {{ row | tojson }}{% endfor %}"
    assert render(source).startswith('1. {"id": 0')
    assert render("{{ rows | length }} {{ rows[5].name.upper() }} {{ text[:2] }}") == "100000 ROW 5 aa"
    assert render("{{ few | map(attribute='id') | join(', ') }}") == "0, 1, 2"
    schema = {"items": {"$ref": "#/$defs/row"}, "$defs": {"row": {"properties": {"name": {"pattern": r"^\d+$"}}}}}
    assert (validate_schema(schema), len(list(validate_value(schema, ROWS[:3])))) == ([], 3)
    assert search_pattern(r"\bdue\b", "it is due")


EXPRESSIONS = st.recursive(
    st.sampled_from(["few", "few[0]", "few[1].name", "few[0].absent", "nothing", "broken", "2", "'a b'", "unknown"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["~", "+", "*", "==", "in", "or"]), inner),
        st.builds("({} | {})".format, inner, st.sampled_from(["list", "join('-')", "default(1)", "map('string')"])),
        st.builds("[{}, {}][1:]".format, inner, inner),
    ),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(EXPRESSIONS, st.sampled_from(["{{ @ }}", "x{{ @ }}", "{% for item in [] %}{{ @ }}{% endfor %}"]))
def test_inline_and_isolated_rendering_match(expression, wrapper):
    def get_outcome():
        try:
            return render(wrapper.replace("@", expression), broken="x{{ nothing }}")
        except StepError as error:
            return error.type

    def exceed_cost(*_):
        raise template.InlineCostExceeded

    inline_outcome = get_outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(template, "run_metered", exceed_cost)
        assert get_outcome() == inline_outcome


def test_check_evaluates_no_expression(monkeypatch):
    def check_template(source):
        return perdure.check(perdure.Flow(name="t", nodes={"n": perdure.Set(value=source)}))

    evaluated = []
    monkeypatch.setitem(jinja_environment.filters, "spy", evaluated.append)
    source = "{% if true %}{{ 1 | spy }}{{ [] | spy }}{% endif %}"
    assert (check_template(source), evaluated) == ([], [])
    [error] = check_template("{% autoescape 1 | spy %}{% endautoescape %}")
    assert "true or false" in error.message
    assert "not a valid regular expression" in validate_pattern("(")


def test_check_is_thread_safe():
    flows = [perdure.Flow(name=f"f{index % 80}", nodes={"n": perdure.Set(value=1)}) for index in range(320)]
    with ThreadPoolExecutor(8) as executor:
        assert not any(executor.map(perdure.check, flows))
