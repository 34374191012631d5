"""Greedy chat through an asyncio script on aiohttp, with a fixed number of requests at once."""

import asyncio
import json
import os
import sys
from pathlib import Path

import aiohttp

from benchmarks.peers.script import read_rows, warm


async def answer(rows: list[dict], url: str, body: dict, concurrency: int) -> list[str]:
    slots, headers = (
        asyncio.Semaphore(concurrency),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:

        async def ask(row: dict) -> str:
            asked = body | {"messages": [{"role": "user", "content": row["prompt"]}]}
            async with slots, session.post(f"{url}/chat/completions", json=asked) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        return await asyncio.gather(*map(ask, rows))


def main(out: str, url: str, model: str, prompts: str, max_tokens: str, concurrency: str) -> None:
    rows, body = (
        read_rows(prompts),
        {"model": model, "temperature": 0, "max_completion_tokens": int(max_tokens)},
    )
    with warm(out, len(rows)):
        Path(out, "texts.json").write_text(json.dumps(asyncio.run(answer(rows, url, body, int(concurrency)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
