"""The billed quantities of one HTTP request, as reported or estimated."""

from dataclasses import dataclass, field


@dataclass
class RequestUsage:
    counts: dict[str, int]
    """By the names that genai-prices uses. `input_tokens` and `output_tokens` include the other token counts."""
    cost: float | None = None
    """In US dollars, if the provider reported it."""
    price_context: dict[str, str] = field(default_factory=dict)
    """Selects a price variant, such as a service tier."""
