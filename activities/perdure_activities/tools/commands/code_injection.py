"""Detection of commands in which a template value would be executed as code.

No quoting is correct at every position in every language, so a value inside code must need none.
"""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from perdure_activities.tools.commands.argument_parser import Argument, Invocation, parse_invocation
from perdure_activities.tools.commands.interpreters import (
    DATA_PROGRAM_PATTERN,
    MAKE,
    PERL,
    PLAIN_WRAPPER_PATTERN,
    SED,
    SHELL,
    SUBCOMMAND_NAMES,
    WRAPPER_PATTERN,
    Interpreter,
    find_interpreter,
    match_interpreter_name,
)
from perdure_flow.errors import StepError
from perdure_flow.templates.template import Segment

_INERT_VALUE = re.compile(r"[\w@%+=:,./-]*")
_PROGRAM_NAME = re.compile(r"[^-\0][^\0\n]{0,1000}")
_XARGS = Interpreter(data_options="-a -d -E -I -J -L -n -P -s", suffix_options="-e -i -l")
_XARGS_PLACEHOLDER = re.compile(r"(?:-[0oprtx]*[IiJ]|--replace=?)(.*)")
_WRAPPER_OPERAND = re.compile(r"run|exec|x|dlx|tool|[\d.]+[smhd]?|\w+=.*", re.DOTALL)
_NO_STDIN = Argument([])
_MAX_PARSED_CHARACTERS = 1000
"""Limits the time that a very long argument takes to match or to split."""


def reject_code_injection(command: Sequence[Argument], stdin: Argument, *, search_path: str, cwd: Path) -> None:
    """Raise `invalid_input` if a value in `command` or `stdin` would reach an interpreter as code or as an option."""
    if not command or not any(argument.values for argument in (*command, stdin)):
        return
    arguments = list(command)
    # Any argument can name an interpreter, because any program can be a wrapper. `is_executed` is true while all
    # the programs before it are known wrappers. After that, only the flow's literal text is treated as a command.
    is_executed = True
    wrapper = ""
    next_index = 0
    while next_index < len(arguments):
        index = next_index
        next_index += 1
        program = arguments[index].text
        if not _PROGRAM_NAME.fullmatch(program) or (arguments[index].values and not is_executed):
            continue
        name = os.path.basename(program)
        if index == 0 and DATA_PROGRAM_PATTERN.fullmatch(name):
            return
        if name in SUBCOMMAND_NAMES and (not is_executed or wrapper in ("npm", "pnpm", "yarn")):
            continue
        if name == "xargs":
            arguments[index + 1 :] = _substitute_xargs_input(arguments[index + 1 :], stdin)
            stdin = _NO_STDIN
        is_wrapper = WRAPPER_PATTERN.fullmatch(name) is not None
        interpreter = match_interpreter_name(name) if is_wrapper else find_interpreter(program, search_path, cwd)
        if is_wrapper:
            wrapper = name
        if interpreter is None:
            is_program = index == 0 or _is_wrapped_program(wrapper, arguments[index - 1].text, program)
            if (is_program and not is_wrapper) or DATA_PROGRAM_PATTERN.fullmatch(name):
                is_executed = False
            continue
        is_entrypoint = index > 0 and arguments[index - 1].text == "--entrypoint"
        # A container's image comes between its entry point and the entry point's arguments.
        invocation = parse_invocation(interpreter, arguments[index + (2 if is_entrypoint else 1) :])
        _check_code(name, interpreter, invocation)
        if is_executed:
            _check_options(name, interpreter, invocation)
            _check_stdin(name, invocation, stdin)
            if interpreter.runs_commands:
                # `env -S` splits its value into the first arguments of the command.
                operands = invocation.program_arguments if name == "env" else []
                for code in invocation.code:
                    inner_command = [*_split_command_line(code.text), *operands]
                    reject_code_injection(inner_command, stdin, search_path=search_path, cwd=cwd)
        # In `sudo -u node sh` and `docker run python sh`, the first name is not the program.
        next_argument = arguments[index + 1].text[:_MAX_PARSED_CHARACTERS] if index + 1 < len(arguments) else ""
        precedes_program = index > 0 and (
            WRAPPER_PATTERN.fullmatch(next_argument) or match_interpreter_name(next_argument)
        )
        if not is_wrapper and not precedes_program:
            is_executed = False
        if interpreter is SHELL and invocation.code and invocation.program_arguments:
            # The argument after a shell's code is its `$0`.
            next_index = len(arguments) - len(invocation.program_arguments) + 1


def _is_wrapped_program(wrapper: str, previous_argument: str, text: str) -> bool:
    """Return whether `text`, which follows `previous_argument`, must be the program that `wrapper` runs."""
    may_be_option_value = (
        previous_argument.startswith("-") and previous_argument != "--" and "=" not in previous_argument
    )
    return bool(PLAIN_WRAPPER_PATTERN.fullmatch(wrapper)) and not (
        may_be_option_value or _WRAPPER_OPERAND.fullmatch(text)
    )


def _check_code(program: str, interpreter: Interpreter, invocation: Invocation) -> None:
    for code in invocation.code:
        # A single value that is the entire program is intended as code.
        if len(code.segments) == 1 and not code.is_composed:
            continue
        if not all(map(_INERT_VALUE.fullmatch, code.values)) or (interpreter is SED and _alters_sed_script(code)):
            raise StepError(
                "invalid_input",
                f"a value with spaces or symbols would be run as code by {program}; "
                "pass it in `env`, in `stdin` or as a separate argument that the code reads",
            )


def _alters_sed_script(code: Argument) -> bool:
    """Return whether a value could add a command. In sed, a delimiter or a letter after an address is sufficient."""
    delimiters = {symbol for text, is_value in code.segments if not is_value for symbol in re.findall("[@%:,/]", text)}
    prefix = ""
    for text, is_value in code.segments:
        is_address = re.fullmatch(r"[\d,$~+\s]*", prefix.rpartition(";")[2])
        is_safe = re.fullmatch(r"[\d,]*", text) if is_address else delimiters.isdisjoint(text)
        if is_value and not is_safe:
            return True
        prefix += text
    return False


def _check_options(program: str, interpreter: Interpreter, invocation: Invocation) -> None:
    if invocation.injected_options:
        raise StepError(
            "invalid_input",
            f"a value would be read as an option of {program}, which can run code; put `--` before the value",
        )
    if interpreter is MAKE and any(map(_is_make_code, invocation.program_arguments)):
        raise StepError("invalid_input", f"a value with `$` or `=` would be run as code by {program}; pass it in `env`")
    if interpreter is PERL and invocation.code:
        for argument in invocation.program_arguments:
            # `perl -n` and `<>` open their arguments with two-argument `open`, which runs `COMMAND |`.
            if argument.values and "|" in (argument.text.strip()[:1], argument.text.strip()[-1:]):
                message = f"a value that begins or ends with `|` could be run as a command by {program}"
                raise StepError("invalid_input", f"{message}; pass it in `env` or in `stdin`")


def _is_make_code(argument: Argument) -> bool:
    """Return whether a value in `argument` could make `make` execute code.

    Make expands `$(shell ...)` in a variable on its command line, and a value could assign a variable such as SHELL.
    """
    return any("$" in value for value in argument.values) or argument.has_value_before(argument.text.find("=") + 1)


def _check_stdin(program: str, invocation: Invocation, stdin: Argument) -> None:
    if not invocation.executes_stdin or not stdin.values:
        return
    if len(stdin.segments) == 1 or not all(map(_INERT_VALUE.fullmatch, stdin.values)):
        raise StepError(
            "invalid_input",
            f"a value in `stdin` would be run as code by {program}; pass the code as a file or an argument",
        )


def _split_command_line(line: str) -> list[Argument]:
    try:
        return [Argument([(token, False)]) for token in shlex.split(line[:_MAX_PARSED_CHARACTERS])]
    except ValueError:
        return []


def _substitute_xargs_input(arguments: Sequence[Argument], stdin: Argument) -> list[Argument]:
    """Return the arguments of xargs with the values in `stdin` where xargs will put them."""
    if not stdin.values:
        return list(arguments)
    command_length = len(parse_invocation(_XARGS, arguments).program_arguments) + 1
    options = arguments[:-command_length]
    placeholder = None
    for index, option in enumerate(options):
        if match := _XARGS_PLACEHOLDER.fullmatch(option.text):
            placeholder = match[1] or (arguments[index + 1].text if option.text[-1] in "IJ" else "{}")
    if not placeholder:
        # The first token can become code, and any token can become an option.
        tokens = stdin.text.split()
        first_option = next((token for token in tokens if token.lstrip("'\"\\").startswith("-")), "")
        input_arguments = (first_option.lstrip("'\"\\"), stdin.text)
        return [*arguments, *(Argument([(text, True)], is_composed=True) for text in input_arguments if text)]
    value = stdin.text.replace("\n", "")
    return [*options, *(_replace_placeholder(argument, placeholder, value) for argument in arguments[len(options) :])]


def _replace_placeholder(argument: Argument, placeholder: str, value: str) -> Argument:
    if placeholder not in argument.text:
        return argument
    segments: list[Segment] = []
    for text, is_value in argument.segments:
        first_literal, *other_literals = text.split(placeholder)
        segments.append((first_literal, is_value))
        for literal in other_literals:
            segments += [(value, True), (literal, is_value)]
    return Argument(segments, is_composed=True)
