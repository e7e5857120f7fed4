"""Parsing of localized numbers, and detection of a table's decimal separator."""

import re
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from perdure.tables.source import quote_value
from perdure_flow.errors import UsageError

_CURRENCY_SYMBOL = re.compile(r"[$€£¥₹₩₽₺]")
_NEGATIVE_NUMBER = re.compile(r"- ?(.*)|(.*)-|\((.*)\)")
_TO_ASCII = str.maketrans("−－＋．，％", "--+.,%")
_MAX_NUMBER_LENGTH = 400


def _compile_number_pattern(decimal_separator: str, group_separator: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?P<group>[{group_separator} '’])\d{{3}}(?:(?P=group)\d{{3}})*"
    lakhs = rf"[1-9]\d?(?:[{group_separator}]\d\d)+[{group_separator}]\d{{3}}"
    return re.compile(
        rf"(?=[{decimal_separator}]?\d)(?P<integer>\d*|{thousands}|{lakhs})"
        rf"(?:[{decimal_separator}](?P<fraction>\d*))?(?:[eE](?P<exponent>[+-]?\d{{1,3}}))?"
    )


_PATTERNS_BY_SEPARATOR = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def parse_number_candidates(text: str) -> dict[str, Decimal]:
    """Return the value of `text` under each decimal separator with which it is a valid number."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return {}
    text = " ".join(_CURRENCY_SYMBOL.sub("", text, count=1).translate(_TO_ASCII).split())
    if match := _NEGATIVE_NUMBER.fullmatch(text):
        sign = "-"
        text = match[match.lastindex or 0].strip()
    else:
        sign = ""
        text = text.removeprefix("+")
    percent_exponent = -2 if text.endswith("%") else 0
    candidates = {}
    for separator, pattern in _PATTERNS_BY_SEPARATOR.items():
        if match := pattern.fullmatch(text.removesuffix("%").rstrip()):
            integer_digits = re.sub(r"\D", "", match["integer"]) or "0"
            exponent = int(match["exponent"] or 0) + percent_exponent
            candidates[separator] = Decimal(f"{sign}{integer_digits}.{match['fraction'] or ''}e{exponent}")
    return candidates


@dataclass(frozen=True)
class _AmbiguousNumber:
    line: int
    text: str


class DecimalSeparatorDetector:
    """Infers the decimal separator of a table's numeric inputs. `1,5` is evidence of it; `1,500` is ambiguous.

    With `defaults_to_point`, most ambiguous numbers are read with a decimal point if there is no evidence.
    """

    def __init__(self, path: str, *, defaults_to_point: bool) -> None:
        self._path = path
        self._defaults_to_point = defaults_to_point
        self._separators_by_input: dict[str, set[str]] = defaultdict(set)
        # The first ambiguous number of each input that the default applies to, and the first that it does not.
        self._defaultable_numbers: dict[str, _AmbiguousNumber] = {}
        self._undecidable_numbers: dict[str, _AmbiguousNumber] = {}
        self._currency_by_input: dict[str, str] = {}

    @property
    def observed_separators(self) -> set[str]:
        return set().union(*self._separators_by_input.values())

    def observe_cell(self, line: int, input_name: str, text: str, *, is_integer: bool) -> None:
        """Record the evidence in one cell. Raises UsageError if its currency differs from that of an earlier cell."""
        candidates = parse_number_candidates(text)
        if candidates:
            self._check_currency(line, input_name, text)
        if len(candidates) == 1:
            self._separators_by_input[input_name].update(candidates)
        elif len(set(candidates.values())) > 1:
            # A program writes 1.500 for one and a half, and a count of 1,500 is not a fraction.
            is_defaultable = self._defaults_to_point and ("," not in text or is_integer)
            numbers = self._defaultable_numbers if is_defaultable else self._undecidable_numbers
            numbers.setdefault(input_name, _AmbiguousNumber(line, text))

    def get_separator(self, input_name: str) -> str:
        """Return the separator for the input's ambiguous numbers, or raise UsageError if it cannot be inferred."""
        separators = self._separators_by_input[input_name] or self.observed_separators
        if len(separators) == 1:
            return next(iter(separators))
        number = self._undecidable_numbers.get(input_name)
        if number is None and separators:  # The evidence conflicts, so the default does not apply.
            number = self._defaultable_numbers.get(input_name)
        if number is None:
            return "."
        values = sorted(parse_number_candidates(number.text).values())
        alternatives = " or ".join(format(value.normalize(), "f") for value in values)
        raise UsageError(
            f"{self._path}:{number.line}: {quote_value(number.text)} in {quote_value(input_name)} could be "
            f"{alternatives}; specify the decimal separator with --decimal . or --decimal ,"
        )

    def _check_currency(self, line: int, input_name: str, text: str) -> None:
        if match := _CURRENCY_SYMBOL.search(text):
            first_currency = self._currency_by_input.setdefault(input_name, match[0])
            if match[0] != first_currency:
                raise UsageError(
                    f"{self._path}:{line}: {quote_value(text)} is in another currency than the {first_currency} "
                    f"above it in {quote_value(input_name)}; use one currency, or make the input a string"
                )
