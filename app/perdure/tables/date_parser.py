"""Parsing of localized dates for inputs with `format: date`, and detection of their order of day and month."""

import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime

from perdure.tables.source import quote_value
from perdure_flow.errors import UsageError

DAY_FIRST = "day"
MONTH_FIRST = "month"
_MAX_DATE_LENGTH = 40
_UNAMBIGUOUS_PATTERNS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_PATTERNS_BY_ORDER = {DAY_FIRST: "%d %m %Y", MONTH_FIRST: "%m %d %Y"}
# The Gregorian year before the first year of each Japanese era, and of the Republic of China's calendar.
_ERA_OFFSETS = {
    **dict.fromkeys(("令和", "R"), 2018),
    **dict.fromkeys(("平成", "H"), 1988),
    **dict.fromkeys(("昭和", "S"), 1925),
    **dict.fromkeys(("大正", "T", "民國", "民国"), 1911),
    **dict.fromkeys(("明治", "M"), 1867),
}
_ERA_YEAR = re.compile(f"^({'|'.join(_ERA_OFFSETS)}) ?([0-9]{{1,3}}(?![0-9])|元)")


def parse_date_candidates(text: str) -> dict[str, date]:
    """Return the date in `text` under each order with which it is valid. An unambiguous format has both orders."""
    text = text.strip().removesuffix(" 00:00:00")
    if len(text) > _MAX_DATE_LENGTH:
        return {}
    text = _ERA_YEAR.sub(_convert_era_year, unicodedata.normalize("NFKC", text))
    normalized_text = re.sub(r"[\s./,年月日년월일-]+", " ", text).strip()
    for pattern in _UNAMBIGUOUS_PATTERNS:
        with suppress(ValueError):
            return dict.fromkeys(_PATTERNS_BY_ORDER, datetime.strptime(normalized_text, pattern).date())
    candidates = {}
    for order, pattern in _PATTERNS_BY_ORDER.items():
        # Dates with dots always have the day first.
        if order == DAY_FIRST or "." not in text:
            with suppress(ValueError):
                candidates[order] = datetime.strptime(normalized_text, pattern).date()
    return candidates


def _convert_era_year(match: re.Match[str]) -> str:
    era, year = match.groups()
    return str(_ERA_OFFSETS[era] + (1 if year == "元" else int(year)))


class DateOrderDetector:
    """Infers the order of day and month in one input. `31/01/2024` is evidence of it; `01/02/2024` is ambiguous."""

    def __init__(self, path: str, input_name: str) -> None:
        self._path = path
        self._input_name = input_name
        self._observed_orders: set[str] = set()
        self._ambiguity_message: str | None = None

    def observe_cell(self, line: int, text: str) -> None:
        candidates = parse_date_candidates(text)
        if len(candidates) == 1:
            self._observed_orders.update(candidates)
        elif len(set(candidates.values())) > 1 and not self._ambiguity_message:
            self._ambiguity_message = (
                f"{self._path}:{line}: {quote_value(text)} in {quote_value(self._input_name)} could be "
                f"{candidates[DAY_FIRST]} or {candidates[MONTH_FIRST]}; write the dates as year-month-day"
            )

    def get_order(self) -> str:
        """Return the order for the input's ambiguous dates, or raise UsageError if it cannot be inferred."""
        if self._ambiguity_message and len(self._observed_orders) != 1:
            raise UsageError(self._ambiguity_message)
        return min(self._observed_orders, default=DAY_FIRST)
