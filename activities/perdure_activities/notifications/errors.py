"""The error with which a sender reports a failed attempt."""


class DeliveryError(Exception):
    """The receiver did not accept the notification. The message contains no part of its URL."""

    def __init__(self, message: str, *, is_final: bool = False, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.is_final = is_final
        self.retry_after_seconds = retry_after_seconds
