"""Rendering of a number under an Excel number format, as a spreadsheet would display it."""

import re
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

BOOLEAN_FORMAT = "boolean"
"""The pseudo number format of a boolean cell."""
# Excel displays these two with the day and month in the order of the user's locale, which the file does not record.
_LOCALE_DATE_FORMATS = ("mm-dd-yy", "m/d/yy h:mm")
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|am/pm|general|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
# Codes for an era (g), its year (e), a Buddhist year (b) and a weekday (aaa), and Thai codes for day, month and year.
_REGIONAL_CODE = re.compile(r"g+e*|e+|b+|aaa+|上午/下午|[วดป]", re.IGNORECASE)
# The system's format, or a calendar other than the Gregorian, whose id precedes the four digits of a language id.
_REGIONAL_PREFIX = re.compile(
    r"\[\$-(?:F|x-sys|[^\]]*,|(?:[0-9A-F]*(?!0[01])[0-9A-F]{2}|[2-9A-F])[0-9A-F]{4}\])", re.IGNORECASE
)
_DIGIT_PLACEHOLDERS = ("0", "#", "?")
_STRFTIME_CODES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
_ROUNDING_CONTEXT = Context(prec=400, rounding=ROUND_HALF_UP)
_SECONDS_PER_DAY = 86_400
_DATE_OF_SERIAL_ZERO = datetime(1899, 12, 31)
_HALF_SECOND = timedelta(milliseconds=500)


def format_cell(number: float, number_format: str) -> str:
    if number_format == BOOLEAN_FORMAT:
        return "TRUE" if number else "FALSE"
    if is_date_or_time_format(number_format):
        return _format_date(number, number_format)
    return _format_number(Decimal(format_plain_number(number)), number_format) or format_plain_number(number)


def format_plain_number(number: float) -> str:
    """Return the 15 significant digits that a spreadsheet keeps, with no exponent."""
    return str(number) if isinstance(number, int) else format(Decimal(f"{number:.15g}"), "f")


def format_iso_date(serial: float, *, with_time: bool = False, separator: str = "T") -> str:
    """Return a serial date in ISO 8601. A time of midnight is omitted unless `with_time`."""
    value = from_excel(serial)
    if not isinstance(value, datetime):
        return str(value)
    return value.isoformat(separator) if with_time or value.time() != time() else value.date().isoformat()


@lru_cache(maxsize=256)
def is_date_or_time_format(number_format: str) -> bool:
    if number_format == BOOLEAN_FORMAT:
        return False
    if is_date_format(number_format):
        return True
    return _has_regional_code(number_format) and set(_parse_sections(number_format)[0]).isdisjoint(_DIGIT_PLACEHOLDERS)


@lru_cache(maxsize=256)
def _has_regional_code(number_format: str) -> bool:
    characters = [token if len(token) == 1 else " " for token in _parse_sections(number_format)[0]]
    return _REGIONAL_CODE.search("".join(characters)) is not None


@lru_cache(maxsize=256)
def _parse_sections(number_format: str) -> list[list[str]]:
    """Return the tokens of each section. The first is for positive numbers, and the second for negative ones."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _render_literal(token: str) -> str:
    if token.startswith("[$"):  # A currency symbol and a locale, such as [$€-407].
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # A colour, padding or fill.
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _format_number(number: Decimal, number_format: str) -> str | None:
    """Return None for a format that would hide the value: an exponent, a fraction, scaling or a condition."""
    sections = _parse_sections(number_format)
    uses_negative_section = number < 0 and len(sections) > 1 and sections[1] != ["@"]
    tokens = sections[1 if uses_negative_section else 0]
    digit_indexes = [index for index, token in enumerate(tokens) if token in _DIGIT_PLACEHOLDERS]
    if not digit_indexes or re.search(r"\[[<>=]", number_format):
        return None
    if {"E", "e", "/"} & set(tokens) or "," in tokens[digit_indexes[-1] :]:
        return None
    point_index = tokens.index(".") if "." in tokens else len(tokens)
    integer_indexes = [index for index in digit_indexes if index < point_index]
    fraction_indexes = [index for index in digit_indexes if index > point_index]
    scaled_number = abs(number) * 100 ** tokens.count("%")
    magnitude = _ROUNDING_CONTEXT.quantize(scaled_number, Decimal(10) ** -len(fraction_indexes))
    integer_digits, _, fraction_digits = format(magnitude, "f").partition(".")
    integer_digits = integer_digits.zfill(tokens[:point_index].count("0"))
    fraction_digits = fraction_digits.rstrip("0").ljust(tokens[point_index:].count("0"), "0")

    parts = ["" if token in (*_DIGIT_PLACEHOLDERS, ",") else _render_literal(token) for token in tokens]
    if point_index < len(tokens):
        parts[point_index] = f".{fraction_digits}" if fraction_digits else ""
    if not integer_indexes:
        parts[point_index] = integer_digits + parts[point_index]
    elif "," in tokens:
        parts[integer_indexes[0]] = f"{int(integer_digits):,}"
    else:
        for index in reversed(integer_indexes[1:]):
            parts[index] = integer_digits[-1:]
            integer_digits = integer_digits[:-1]
        parts[integer_indexes[0]] = integer_digits
    text = "".join(parts).strip()
    # A format may mark a negative number by colour alone.
    has_sign = uses_negative_section and any(sign in text for sign in "-(−")
    return f"-{text}" if number < 0 and magnitude and not has_sign else text


def _format_duration(days: float, number_format: str) -> str:
    total_minutes, seconds = divmod(round(abs(days) * _SECONDS_PER_DAY), 60)
    hours, minutes = divmod(total_minutes, 60)
    sign = "-" if days < 0 else ""
    text = f"{sign}{hours}:{minutes:02}"
    return f"{text}:{seconds:02}" if seconds or "s" in number_format.lower() else text


def _depends_on_locale(number_format: str) -> bool:
    if number_format in _LOCALE_DATE_FORMATS or _REGIONAL_PREFIX.search(number_format):
        return True
    return _has_regional_code(number_format)


def _format_date(serial: float, number_format: str) -> str:
    """Render a date, time or duration. A format that depends on the locale or is unsupported yields ISO 8601."""
    if is_timedelta_format(number_format):
        return _format_duration(serial, number_format)
    tokens = _parse_sections(number_format)[0]
    if _depends_on_locale(number_format) or "0" in tokens:
        return format_iso_date(serial, separator=" ")
    value = from_excel(serial)
    if isinstance(value, time):
        value = datetime.combine(_DATE_OF_SERIAL_ZERO, value)
    value += _HALF_SECOND  # Rounds to the nearest second.
    codes = {index: token.lower() for index, token in enumerate(tokens) if token[0].lower() in "ymdhsa"}
    hour = (value.hour % 12 or 12) if "am/pm" in codes.values() else value.hour
    parts = [_render_literal(token) for token in tokens]
    code_letters = [" ", *(code[0] for code in codes.values()), " "]
    for position, (index, code) in enumerate(codes.items(), 1):
        # `m` means minutes after hours or before seconds, and otherwise the month.
        is_minute = code_letters[position - 1] == "h" or code_letters[position + 1] == "s"
        numbers = {"m": value.minute if is_minute else value.month, "d": value.day, "h": hour, "s": value.second}
        if code in _STRFTIME_CODES:
            parts[index] = value.strftime(_STRFTIME_CODES[code])
        elif code[0] in numbers and len(code) <= 2:
            parts[index] = str(numbers[code[0]]).zfill(len(code))
        else:
            return format_iso_date(serial, separator=" ")
    return "".join(parts).strip()
