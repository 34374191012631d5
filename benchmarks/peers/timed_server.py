"""Stands in for a GPU's server: 256 requests run at once, each for 1 to 3 seconds, and the rest queue."""

import argparse
import asyncio
import random

from aiohttp import web

SLOTS = asyncio.Semaphore(256)


async def models(request: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "served"}]})


async def chat(request: web.Request) -> web.Response:
    prompt = (await request.json())["messages"][-1]["content"]
    async with SLOTS:
        await asyncio.sleep(random.Random(prompt).uniform(1, 3))
    return web.json_response({"choices": [{"message": {"content": prompt}, "finish_reason": "stop"}]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_known_args()[0]
    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    ready = "Application startup complete"  # As vLLM says it.
    web.run_app(
        app, host=options.host, port=options.port, backlog=2048, print=lambda _: print(ready, flush=True)
    )
