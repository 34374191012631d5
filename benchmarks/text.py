"""Text from a chat model, greedy and in float32, against transformers and vLLM."""

import json
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.inputs import photo, questions, write_rows
from benchmarks.peers.chat import conversation
from benchmarks.peers.script import read_rows
from benchmarks.race import OURS, ROOT, Contender, genbatch, parser_for, peer, race, scratch
from jobs.store import Run

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
ABOUT_A_PHOTO = ("Describe this image in one sentence.", "What is the main colour?", "Is it a photograph?")
VLLM_PYTHON = ROOT / ".venv-vllm/bin/python"


def download(model: str) -> str:
    return snapshot_download(
        model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )


def untiled(model: str, folder: Path) -> str:
    """SmolVLM cuts each image into 17 tiles, which a CPU takes most of a minute over. This copy uses one."""
    folder.mkdir()
    for file in Path(download(model)).iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(
                json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False})
            )
        else:
            (folder / file.name).symlink_to(file)
    return str(folder)


def run_batch(model: str, rows: list[dict], max_tokens: int, folder: Path) -> Contender:
    """`vllm run-batch`, which reads and writes OpenAI's batch format."""
    body = {"model": model, "temperature": 0, "max_completion_tokens": max_tokens}
    requests = (
        {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
        | {"body": body | {"messages": conversation(row)}}
        for number, row in enumerate(rows)
    )
    # The `vllm` command would look for a distribution of that name, which the CPU build is not.
    command = [VLLM_PYTHON, "-m", "vllm.entrypoints.launchers.run_batch"]
    command += ["-i", write_rows(folder / "batch.jsonl", requests)]
    return lambda out: [[*command, "-o", out, "--model", model, "--dtype=float32", "--enforce-eager"]]


def texts_of(results: Path) -> list[str]:
    if results.is_dir():
        return json.loads((results / "texts.json").read_text())
    return [row["response"]["body"]["choices"][0]["message"]["content"] for row in read_rows(results)]


def compare_texts(ours: Path, theirs: Path) -> str:
    texts, others = [record["text"] for record in Run.open(ours).records(["text"])], texts_of(theirs)
    same = sum(text.strip() == other.strip() for text, other in zip(texts, others, strict=True))
    if same < 0.95 * len(texts):  # A near tie can go either way when sums are taken in another order.
        raise SystemExit(f"Only {same} of {len(texts)} texts agree with {theirs.name}.")
    return f"{same} of {len(texts)} texts equal"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument(
        "--images", type=int, help="ask three questions about each of this many images instead"
    )
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with scratch() as folder:
        if options.images:
            model, rows = untiled(VISION_MODEL, folder / "model"), []
            for number in range(options.images):
                photo(number).save(image := folder / f"{number}.png")
                rows += [{"prompt": question, "image": str(image)} for question in ABOUT_A_PHOTO]
        else:
            model = download(TEXT_MODEL)
            rows = [{"prompt": prompt} for prompt in questions(options.prompts, options.seed)]
        data = write_rows(folder / "rows.jsonl", rows)
        settings = [f"modality={'img2text' if options.images else 'text2text'}", f"ar.model={model}"]
        settings += [f"data.path={data}", f"ar.max_tokens={options.max_tokens}", "ar.temperature=0"]
        job = (model, data, options.max_tokens)
        if options.engine == "vllm":
            ours = genbatch(*settings, "ar.engine=vllm", "ar.options.enforce_eager=true", python=VLLM_PYTHON)
            ways = ["vllm"]
        else:
            ours = genbatch(*settings)
            ways = ["generate"] if options.images else ["generate", "generate_batch", "vllm"]
        peers = {
            way: peer("chat", way, *job, python=VLLM_PYTHON if way == "vllm" else sys.executable)
            for way in ways
        }
        if "generate_batch" in peers:
            peers["vllm-run-batch"] = run_batch(model, rows, options.max_tokens, folder)
        if any(name.startswith("vllm") for name in options.peers or peers):
            subprocess.run([ROOT / ".ci/env", "vllm"], check=True)
        race({OURS: ours, **peers}, len(rows), compare_texts, options, folder)


if __name__ == "__main__":
    main()
