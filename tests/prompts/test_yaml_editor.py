"""Replacing one string in a YAML or JSON file without changing any other byte."""

import json
import random

import pytest

from perdure import UsageError
from perdure.prompts.yaml_editor import replace_scalar
from perdure_flow.loader.document import parse_document

PROMPT_KEY_PATH = ("nodes", "a", "prompt")
TEXT_FRAGMENTS = [
    *("word", "é", "語", "😀", " ", "  ", "\n", "\n", "\n\n", "\t", "\r", "\r\n", "\x1b", "\x85", "\u2028", "\ufeff"),
    *("#", " # no comment", ": ", "- ", "'", '"', "\\", "{{ x }}", "|", ">", "&a", "*a", "---", "...", "%", ",", "}"),
    *("null", "true", "12", "\xa0"),
]
# The text before the scalar, the scalar, and the text after it.
SCALAR_STYLES = [
    ("    prompt: ", "old", "\n"),
    ("    prompt:    ", "old", "   # beside\n"),
    ("    prompt: ", "old\n      and more", "\n"),
    ("    prompt: ", "'it''s'", " # beside\n"),
    ("    'prompt' : ", '"old\\n # text"', "\n"),
    ("    prompt: &mine !!str ", "old", "\n"),
    ("    prompt:  # beside\n      ", '"old"', "\n"),
    ("    prompt: ", "|\n      old\n      # text", "\n"),
    ("    prompt: ", ">-\n          old\n\n          more", "\n"),
    ("    prompt: ", "|2\n        old\n      more", "\n"),
    ("    prompt: ", "|+\n      old", "\n"),
]
FILE_ENDINGS = [
    "",
    "\n\n",
    "    # below\n    retries: 1 # é\n",
    "\n# far\n  b: {type: llm, prompt: old}\n",
    "  \n    x: 1",
]


def generate_text(rng):
    return "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(1, 7)))


def read_prompt(source):
    return parse_document(source).data["nodes"]["a"]["prompt"]


@pytest.mark.parametrize("seed", range(4))
def test_random_text_round_trips_and_preserves_other_bytes(seed):
    rng = random.Random(seed)
    for _ in range(120):
        key, old, line_end = rng.choice(SCALAR_STYLES)
        newline = rng.choice(["\n", "\r\n"])
        text = generate_text(rng)
        head = f"# 😀 top\nname:   'x'\n\nnodes:\n  a:   # prompt: old\n    type: llm\n{key}".replace("\n", newline)
        comment = line_end.removesuffix("\n")
        tail = f"\n{rng.choice(FILE_ENDINGS)}".replace("\n", newline)
        source = head + old.replace("\n", newline) + comment + tail
        result = replace_scalar(source, PROMPT_KEY_PATH, text, newline)
        assert read_prompt(result) == text, (source, text)
        assert result.startswith(head) and result.endswith(tail), (source, text)
        assert comment in result[len(head) :], (source, text)
        assert newline == "\n" or "\n" not in result.replace("\r\n", "")
        assert read_prompt(replace_scalar(result, PROMPT_KEY_PATH, read_prompt(source), newline)) == read_prompt(source)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json_file_remains_valid_json(indent):
    rng = random.Random(0)
    for _ in range(40):
        node = {"type": "llm", "prompt": "old", "vars": {"prompt": "old"}}
        source = json.dumps({"nodes": {"a": node}}, indent=indent)
        text = generate_text(rng)
        result = replace_scalar(source, PROMPT_KEY_PATH, text, "\n")
        prefix, suffix = source.split('"old"', 1)
        assert json.loads(result.removeprefix(prefix).removesuffix(suffix)) == text
        assert json.loads(replace_scalar(source, ("nodes", "a", "system"), text, "\n"))["nodes"]["a"]["system"] == text


@pytest.mark.parametrize(
    "value", ["plain  # c", "'single'", '"double {{ x }}"', "| # c\n       one\n\n         two", "|-\n      one"]
)
def test_restoring_old_text_restores_file(value):
    source = f"nodes:\n  a:\n    prompt: {value}\n\n    # c\n    type: llm\n"
    other_text = "another\n" if read_prompt(source).endswith("\n") else "another"
    assert (
        replace_scalar(
            replace_scalar(source, PROMPT_KEY_PATH, other_text, "\n"), PROMPT_KEY_PATH, read_prompt(source), "\n"
        )
        == source
    )


def test_new_key_inserted_above_prompt_comment():
    source = "nodes:\n  a:\n    type: llm\n    # Why\n    prompt: Hi\n"
    assert replace_scalar(source, ("nodes", "a", "system"), "One\nTwo\n", "\n") == (
        "nodes:\n  a:\n    type: llm\n    system: |\n      One\n      Two\n    # Why\n    prompt: Hi\n"
    )


@pytest.mark.parametrize("nodes", ["{a: {prompt: &p x}, b: {prompt: *p}}", "{b: &n {prompt: x}, a: *n}"])
def test_anchored_value_rejected(nodes):
    with pytest.raises(UsageError, match="YAML alias"):
        replace_scalar(f"nodes: {nodes}", PROMPT_KEY_PATH, "new", "\n")


def test_alias_replaced_without_changing_anchor():
    source = "nodes:\n  b: {prompt: &p x}\n  a:\n    prompt: *p # c\n"
    assert replace_scalar(source, PROMPT_KEY_PATH, "new", "\n") == source.replace("*p", "new")
