"""A parser for an interpreter's command line, which finds the arguments that are source code."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from perdure_activities.tools.commands.interpreters import PERL, SCRIPT_FILE_PATTERN, SHELL, Interpreter
from perdure_flow.templates.template import Segment

_STDIN_PATHS = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
_MAX_OPTION_GROUP_LENGTH = 64


@dataclass(frozen=True)
class Argument:
    """Rendered text, in segments that are either template values or the flow's literal text."""

    segments: Sequence[Segment]
    is_composed: bool = False
    """An expression built the text from several parts, so even a single segment is not one value."""

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.segments)

    @property
    def values(self) -> list[str]:
        return [text for text, is_value in self.segments if is_value and text]

    def remove_prefix(self, length: int) -> Argument:
        segments = []
        for text, is_value in self.segments:
            if len(text) > length:
                segments.append((text[length:], is_value))
            length = max(length - len(text), 0)
        return Argument(segments, self.is_composed)

    def has_value_before(self, index: int) -> bool:
        offset = 0
        for text, is_value in self.segments:
            if is_value and text and offset < index:
                return True
            offset += len(text)
        return False


def join_arguments(arguments: Iterable[Argument]) -> Argument:
    segments: list[Segment] = []
    is_composed = False
    for argument in arguments:
        segments += [(" ", False), *argument.segments]
        is_composed |= argument.is_composed
    return Argument(segments[1:], is_composed)


@dataclass
class Invocation:
    """The result of parsing an interpreter's arguments."""

    code: list[Argument] = field(default_factory=list)
    injected_options: list[Argument] = field(default_factory=list)
    """Arguments that are options because of a template value."""
    program_arguments: list[Argument] = field(default_factory=list)
    has_program: bool = False
    executes_stdin: bool = False


def parse_invocation(interpreter: Interpreter, arguments: Sequence[Argument]) -> Invocation:
    """Parse the `arguments` that follow the interpreter's name."""
    return _InvocationParser(interpreter, arguments).parse()


class _InvocationParser:
    def __init__(self, interpreter: Interpreter, arguments: Sequence[Argument]) -> None:
        self._interpreter = interpreter
        self._remaining = deque(arguments)
        self._invocation = Invocation()
        self._operands: list[Argument] = []
        self._program_operand = interpreter.program_operand
        self._accepts_options = True
        self._has_code_flag = False

    def parse(self) -> Invocation:
        while self._remaining:
            argument = self._remaining.popleft()
            if not self._accepts_options:
                self._operands.append(argument)
            elif argument.text == "--" or (argument.text == "-" and self._interpreter is SHELL):
                self._accepts_options = self._interpreter.forwards_to_shell and not self._invocation.has_program
            elif self._is_option(argument.text):
                self._read_options(argument)
            elif self._has_code_flag and self._interpreter.accepts_options_after_code:
                self._has_code_flag = False
                self._read_flagged_code(argument)
            else:
                self._operands.append(argument)
                is_leading = len(self._operands) <= self._interpreter.leading_operand_count
                self._accepts_options = is_leading or self._interpreter.permutes_options
        self._read_program_operand()
        if not self._invocation.has_program and (self._interpreter.executes_stdin or self._has_code_flag):
            self._invocation.executes_stdin = True
        return self._invocation

    def _read_flagged_code(self, argument: Argument) -> None:
        if self._invocation.has_program:
            self._remaining.appendleft(argument)
        else:
            self._invocation.code.append(argument)
            self._invocation.has_program = True

    def _is_option(self, text: str) -> bool:
        if len(text) < 2:
            return False
        if text[0] == "-" or (text[0] == "+" and self._interpreter is SHELL) or self._is_editor_command(text):
            return True
        return text.lower() in self._interpreter.code_flags.split()

    def _is_editor_command(self, text: str) -> bool:
        return text[0] == "+" and "+" in self._interpreter.code_options.split()

    def _read_options(self, argument: Argument) -> None:
        text = argument.text
        is_group = text[0] in "-+" and text[1] != "-" and self._interpreter.groups_options
        if self._is_editor_command(text):
            name_end = 1
            self._read_option("+", argument.remove_prefix(1))
        elif not is_group or (len(text) > 2 and text in self._list_option_names()):
            name, separator, _ = text.partition("=")
            name_end = len(name)
            attached_value = argument.remove_prefix(name_end + 1) if separator else None
            if not self._read_option(self._expand_name(name), attached_value) and not separator:
                self._skip_possible_value()
        else:
            for name_end in range(2, len(text) + 1):
                attached_value = argument.remove_prefix(name_end) if name_end < len(text) else None
                if (
                    self._read_option(text[0] + text[name_end - 1], attached_value)
                    or name_end > _MAX_OPTION_GROUP_LENGTH
                ):
                    break
        if argument.has_value_before(name_end):
            self._invocation.injected_options.append(argument)

    def _list_option_names(self) -> list[str]:
        syntax = self._interpreter
        option_lists = (
            syntax.code_flags,
            syntax.code_options,
            syntax.hook_options,
            syntax.file_options,
            syntax.data_options,
        )
        return " ".join((*option_lists, syntax.pair_options, syntax.plain_flags)).split()

    def _expand_name(self, name: str) -> str:
        """Return the option that `name` abbreviates or spells differently, or else `name`."""
        syntax = self._interpreter
        option_names = self._list_option_names()
        name = name.replace("_", "-")
        if syntax.ignores_case:
            name = name.lower()
        if not syntax.groups_options and name not in option_names:
            name = re.sub("^--", "-", name)
        if name in option_names or not (name.startswith("--") or syntax.ignores_case):
            return name
        return next((option_name for option_name in option_names if option_name.startswith(name)), name)

    def _read_option(self, name: str, attached_value: Argument | None) -> bool:
        """Read one option, and return whether it takes a value."""
        syntax = self._interpreter
        invocation = self._invocation
        if name in syntax.stdin_flags.split():
            invocation.executes_stdin = True
        if name in syntax.final_options.split():
            self._accepts_options = False
        if name in syntax.code_flags.split():
            self._has_code_flag = True
            self._program_operand = syntax.flagged_operand
            if attached_value is not None and name.startswith("--"):
                self._remaining.appendleft(attached_value)
            return False
        if name in syntax.code_options.split():
            invocation.code.append(attached_value or self._take_argument())
            invocation.has_program = True
        elif name in syntax.hook_options.split():
            hook = attached_value or self._take_argument()
            invocation.code.append(Argument(hook.segments, is_composed=True))
        elif name in syntax.file_options.split():
            program = (attached_value or self._take_argument()).text
            invocation.executes_stdin |= program in (*_STDIN_PATHS, *syntax.stdin_programs.split())
            invocation.has_program = True
        elif name in syntax.pair_options.split():
            self._take_argument()
            self._take_argument()
        elif name in syntax.data_options.split():
            # A shell takes the value of `-o` from the next argument even in a group, as in `-oc pipefail CODE`.
            if attached_value is None or syntax is SHELL:
                self._take_argument()
            return syntax is not SHELL or len(name) > 2
        elif syntax is PERL and attached_value and re.match("-F[/'\"]|-dt?[:=]", name + attached_value.text):
            # Perl interpolates a delimited `-F` pattern, and the module of `-d:`, into the program.
            invocation.code.append(Argument(attached_value.segments, is_composed=True))
        else:
            return name in syntax.suffix_options.split()
        return True

    def _take_argument(self) -> Argument:
        return self._remaining.popleft() if self._remaining else Argument([])

    def _skip_possible_value(self) -> None:
        """Skip the possible value of an unknown long option, so that it does not hide the options after it."""
        if self._program_operand != "file" or len(self._remaining) < 2:
            return
        candidate = self._remaining[0].text
        next_argument = self._remaining[1]
        is_script = SCRIPT_FILE_PATTERN.search(candidate)
        precedes_option = self._is_option(next_argument.text) and not next_argument.has_value_before(1)
        if not self._is_option(candidate) and not is_script and precedes_option:
            self._remaining.popleft()

    def _read_program_operand(self) -> None:
        invocation = self._invocation
        operands = self._operands[self._interpreter.leading_operand_count :]
        invocation.program_arguments = operands
        if invocation.has_program or not operands or self._program_operand == "none":
            return
        invocation.has_program = True
        invocation.program_arguments = operands[1:]
        invocation.executes_stdin |= operands[0].text in _STDIN_PATHS
        if self._program_operand == "code":
            invocation.code.append(operands[0])
        elif self._program_operand == "separate":
            invocation.code += operands
        elif self._program_operand == "joined":
            # GNU parallel quotes the arguments that follow `:::`.
            end = next((index for index, operand in enumerate(operands) if index and operand.text == ":::"), None)
            invocation.code.append(join_arguments(operands[:end]))
