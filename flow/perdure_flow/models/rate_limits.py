"""The rate limits of a provider or a model."""

from typing import Annotated

from pydantic import Field

from perdure_flow.definition.base import DefinitionModel


class Limits(DefinitionModel):
    """Rate limits, which apply across all the runs and workers that share a store. A call waits in a queue, and the
    wait does not count towards its timeout or retries."""

    requests_per_minute: Annotated[float, Field(ge=0.001, le=1e9, strict=True)] | None = None
    """The maximum rate of calls. They are spread evenly over the minute."""
    tokens_per_minute: Annotated[int, Field(ge=1, le=10**12, strict=True)] | None = None
    """The maximum rate of prompt and response tokens. They are estimated before a call, and corrected to the usage
    that the provider reports."""
    concurrency: Annotated[int, Field(ge=1, le=1_000_000, strict=True)] | None = None
    """The maximum number of concurrent calls."""
