"""Streaming clients. They run in a process of their own, so that they do not share the server's interpreter."""

import asyncio
import itertools
import statistics
import time
from typing import Any

import aiohttp
from timing import Figures


async def arrivals(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> list[float]:
    """When the request was sent, and when each event came."""
    times = [time.perf_counter()]
    async with session.post(f"{url}/v1/completions", json=body | {"stream": True}, raise_for_status=True) as response:
        async for line in response.content:
            if b'"error"' in line:
                raise RuntimeError(line)
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
    return times


def stream_all(url: str, bodies: list[dict[str, Any]]) -> Figures:
    """Sends them all at once. Each must run to its `max_tokens`."""

    async def gather() -> list[list[float]]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(arrivals(session, url, body) for body in bodies))

    clients = asyncio.run(gather())
    seconds = max(times[-1] for times in clients) - min(times[0] for times in clients)
    waits = {
        "first": [times[1] - times[0] for times in clients],
        "next": [later - earlier for times in clients for earlier, later in itertools.pairwise(times[1:])],
    }
    figures = {"result": sum(body["max_tokens"] for body in bodies) / seconds}
    for name, values in waits.items():
        percentiles = statistics.quantiles(values, n=100, method="inclusive")
        figures |= {f"{name}_token_ms_p50": 1000 * percentiles[49], f"{name}_token_ms_p99": 1000 * percentiles[98]}
    return figures
