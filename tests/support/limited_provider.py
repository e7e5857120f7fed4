"""A scripted model provider that enforces a concurrency limit and a request rate, and counts what it is paid for."""

from collections import Counter

from support.model_server import ScriptedResponse


class LimitedProvider:
    """Responds for `server`. While `outage_status` is set, all prompts but `draft...` get that HTTP status."""

    def __init__(self, server, *, concurrency, requests_per_second, latency_seconds):
        self.outage_status = None
        self.is_limited = False
        self.paid_prompts = Counter()
        self.rejected_count = 0
        """The number of responses with the status 429."""
        self._server = server
        self._concurrency = concurrency
        self._requests_per_second = requests_per_second
        self._latency_seconds = latency_seconds
        self._bucket_level = requests_per_second
        self._refill_time = 0.0
        server.respond = self._respond

    def _respond(self, request):
        if self.outage_status and not request.prompt.startswith("draft"):
            return ScriptedResponse(status=self.outage_status)
        if self.is_limited and (self._server.active > self._concurrency or not self._take_token(request.time)):
            self.rejected_count += 1
            return ScriptedResponse(status=429)
        self.paid_prompts[request.prompt] += 1
        return ScriptedResponse(request.prompt, delay_seconds=self._latency_seconds if self.is_limited else 0)

    def _take_token(self, now):
        """Take a token from a bucket that holds one second's quota, and return whether there was one."""
        refill = (now - self._refill_time) * self._requests_per_second
        self._bucket_level = min(self._bucket_level + refill, self._requests_per_second)
        self._refill_time = now
        if self._bucket_level < 1:
            return False
        self._bucket_level -= 1
        return True
