"""The client that the peers share."""

from benchmarks.peers.job import API_KEY, Job
from openai import AsyncOpenAI, DefaultAioHttpClient


def create_openai_client(job: Job) -> AsyncOpenAI:
    """Use the aiohttp transport, which the library recommends for concurrency. Retries are left to the engine."""
    return AsyncOpenAI(base_url=job.base_url, api_key=API_KEY, max_retries=0, http_client=DefaultAioHttpClient())
