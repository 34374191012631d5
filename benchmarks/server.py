"""The openai engine, with no concurrency set, against an asyncio script at several, on vLLM's server.

Run it as `tests/loopback-only .venv-vllm/bin/python -m benchmarks.server`, with the model in the hub's cache.
"""

import os

from benchmarks.inputs import questions, write_rows
from benchmarks.race import OURS, genbatch, parser_for, peer, race, run, scratch
from benchmarks.text import TEXT_MODEL, compare_texts, download
from tests.servers.support import KEY, real_server


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[32, 128, 256])
    parser.add_argument("--timed", action="store_true", help="use a server that only waits, as for a GPU")
    options = parser.parse_args()
    os.environ["OPENAI_API_KEY"] = KEY
    serve = ["-m", "vllm.entrypoints.openai.api_server", f"--model={download(TEXT_MODEL)}", "--dtype=float32"]
    # Every contender sends the same prompts, which only the first would have to wait for.
    serve += ["--served-model-name=served", "--enforce-eager", "--no-enable-prefix-caching"]
    if options.timed:
        serve = ["-m", "benchmarks.peers.timed_server"]
    with scratch() as folder, real_server(serve, folder / "log") as url:
        data = write_rows(folder / "rows.jsonl", ({"prompt": each} for each in questions(options.prompts, 0)))
        settings = ["modality=text2text", "ar.engine=openai", f"ar.base_url={url}", "ar.model=served"]
        settings += [f"data.path={data}", f"ar.max_tokens={options.max_tokens}", "ar.temperature=0"]
        run(genbatch(*settings, "data.limit=8")(folder / "warm-up")[0], isolated=False)
        peers = {
            f"asyncio-{count}": peer("client", url, "served", data, options.max_tokens, count)
            for count in options.concurrency
        }
        race({OURS: genbatch(*settings), **peers}, options.prompts, compare_texts, options, folder, False)


if __name__ == "__main__":
    main()
