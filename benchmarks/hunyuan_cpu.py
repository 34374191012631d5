"""The native engine against real vLLM-Omni on a CPU: one random checkpoint, the same prompts and settings.

    .ci/env omni && python -m benchmarks.hunyuan_cpu

Both run in bfloat16, the only dtype of vLLM-Omni's image stage, and in a network namespace that has only
loopback. Each draws one image to warm up, and then the timed ones.
"""

import argparse
import json
import os
import re
import string
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from pipelines.contract import Request
from pipelines.engines import engine_kind
from pipelines.hardware import usable_cores
from pipelines.settings import ArSettings, DitSettings, Task
from prompt_utils.presets import find_preset

ROOT = Path(__file__).parents[1]
PYTHONS = {"native": sys.executable, "omni": ROOT / ".venv-omni/bin/python"}
# The script sets that variable, which would beat the small cache below and inflate vLLM-Omni's memory.
LOOPBACK_ONLY = [ROOT / "tests/loopback-only", "env", "-u", "VLLM_CPU_KVCACHE_SPACE"]
OMNI_ON_CPU = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "DIFFUSION_ATTENTION_BACKEND": "TORCH_SDPA",
    "TORCHDYNAMO_DISABLE": "1",  # Its one compiled function takes longer to build than it ever saves.
    "PYTHONDONTWRITEBYTECODE": "",
}
SIZES = {
    "hidden": 512,
    "layers": 4,
    "heads": 8,
    "experts": 16,
    "top_k": 4,
    "expert_width": 256,
    "patch_width": 128,
}
THOUGHT = {"think": string.ascii_uppercase + string.digits, "recaption": string.ascii_lowercase[::-1]}
SYSTEM_PROMPT = "You plan a picture, you rewrite its prompt with care, and only then do you draw it."


def build_checkpoint(folder: Path) -> None:
    """Random weights, but for a planted chain of tokens that gives every thought the same length."""
    from safetensors.torch import load_file, save_file

    from prompt_utils.hunyuan import Vocabulary
    from tests.omni.checkpoint import Sizes, build

    file = build(folder, Sizes(**SIZES)) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    embedding, head = weights["model.wte.weight"], weights["lm_head.weight"]
    encode = Vocabulary(folder / "tokenizer.json").encode_all
    links = [link for name, body in THOUGHT.items() for link in pairwise(encode(f"<{name}>{body}</{name}>"))]
    for channel, (token, successor) in enumerate(links, start=SIZES["hidden"] - len(links)):
        embedding[token] = embedding[token].clamp(-3, 3)  # Undo the builder's own, shorter chain.
        embedding[token, channel] = 4 * SIZES["hidden"] ** 0.5
        head[:, channel] = 0
        head[successor, channel] = 64 / SIZES["hidden"] ** 0.5
    save_file(weights, file, metadata={"format": "pt"})


def task_for(arguments: argparse.Namespace) -> Task:
    shared = {"model": str(arguments.folder / "checkpoint"), "dtype": "bfloat16"}
    ar = ArSettings(**shared, max_tokens=128)
    dit = DitSettings(**shared, steps=arguments.steps, guidance=2.5, size="256x256")
    if arguments.engine == "omni":
        ar.batch_size, dit.batch_size = arguments.omni_ar_batch, arguments.omni_dit_batch
        # A cache just large enough, where vLLM would otherwise take a share of all memory.
        ar.options = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**26}
        # One process fewer to start and to hold.
        dit.options = {"distributed_executor_backend": "uni"}
    preset = find_preset("text2img", "think_recaption")
    return Task(preset, ar, dit, SYSTEM_PROMPT, trust_remote_code=arguments.engine == "omni")


def family(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds() -> float:
    return sum(sum(member.cpu_times()[:2]) for member in family(os.getpid()))


def generate(arguments: argparse.Namespace) -> None:
    """The measured process."""
    task = task_for(arguments)
    requests = [
        Request((row, 0), row, f"Lighthouse number {row} on a windy hill, seen from the harbour at dawn.")
        for row in range(arguments.prompts + 1)
    ]
    engine = engine_kind(arguments.engine).load(task)
    try:
        results = list(engine.stream(requests[:1], task))
        start, start_cpu = time.perf_counter(), cpu_seconds()
        results += engine.stream(requests[1:], task)
        seconds, cpu = time.perf_counter() - start, cpu_seconds() - start_cpu
    finally:
        engine.close()
    if errors := [result.error for result in results if result.error]:
        raise SystemExit(errors[0])
    results.sort(key=lambda result: result.key)
    np.savez(
        arguments.folder / arguments.engine,
        seconds=seconds,
        cpu=cpu,
        own_peak=1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]),
        thoughts=[(result.think, result.recaption) for result in results],
        images=[np.asarray(result.image) for result in results],
    )


def measure(engine: str, arguments: argparse.Namespace) -> dict:
    threads = arguments.omni_threads if engine == "omni" else len(usable_cores())
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_MODULES_CACHE": str(arguments.folder)}
    command = [PYTHONS[engine], "-m", "benchmarks.hunyuan_cpu", *sys.argv[1:]]
    command += ["--engine", engine, "--folder", arguments.folder]
    log, start, peak = arguments.folder / f"{engine}.log", time.perf_counter(), 0
    with log.open("w") as output:
        process = subprocess.Popen(
            [*LOOPBACK_ONLY, *command], cwd=ROOT, env=environment | OMNI_ON_CPU, stdout=output, stderr=output
        )
        while process.poll() is None:
            before = time.process_time()
            with suppress(psutil.NoSuchProcess):  # PSS counts a page that several processes share once.
                peak = max(peak, sum(member.memory_full_info().pss for member in family(process.pid)))
            with suppress(subprocess.TimeoutExpired):  # Looking is costly: spend 1% of a core on it.
                process.wait(0.1 + 100 * (time.process_time() - before))
    seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"{log.read_text()[-4000:]}\n{engine} failed.")
    if engine == "omni" and "Handling AR KV reuse" not in log.read_text():
        raise SystemExit("vLLM-Omni did not reuse its KV, so it was not at its best.")
    saved = np.load(arguments.folder / f"{engine}.npz")
    return {
        "warm images/s": arguments.prompts / float(saved["seconds"]),
        "whole-process images/s": (arguments.prompts + 1) / seconds,
        "warm CPU-seconds per image": float(saved["cpu"]) / arguments.prompts,
        "peak memory, GB": max(peak, int(saved["own_peak"])) / 1e9,  # Exact for a single process.
    }


def require_same_work(folder: Path) -> str:
    native, omni = (np.load(folder / f"{engine}.npz") for engine in PYTHONS)
    if any(
        thought != list(THOUGHT.values()) for run in (native, omni) for thought in run["thoughts"].tolist()
    ):
        raise SystemExit(f"The thoughts differ: {native['thoughts'][0]} and {omni['thoughts'][0]}")
    ours, theirs = native["images"].astype(int), omni["images"].astype(int)
    apart, unrelated = (
        np.abs(ours - other).mean(axis=(1, 2, 3)) for other in (theirs, np.roll(theirs, 1, axis=0))
    )
    summary = (
        f"at most {apart.max():.1f} levels apart on average, against {unrelated.min():.1f} for other seeds"
    )
    if apart.max() > unrelated.min() / 2:  # Rounding in bfloat16 flips some of the routing.
        raise SystemExit(f"The images differ: {summary}.")
    return f"Both wrote the same thoughts and drew the same images: {summary}."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--omni-threads", type=int, default=len(usable_cores()))
    parser.add_argument("--omni-ar-batch", type=int, default=16)
    parser.add_argument("--omni-dit-batch", type=int, default=1)
    parser.add_argument("--engine", choices=PYTHONS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.engine:
        return generate(arguments)
    with tempfile.TemporaryDirectory() as folder:
        arguments.folder = Path(folder)
        build_checkpoint(arguments.folder / "checkpoint")
        native, omni = (measure(engine, arguments) for engine in PYTHONS)
        print(require_same_work(arguments.folder))
    print(f"{arguments.prompts} prompts, {arguments.steps} guided steps, 256x256, {json.dumps(SIZES)}")
    print("| | native | vLLM-Omni | ratio |\n|---|---|---|---|")
    for name in native:
        print(f"| {name} | {native[name]:.3f} | {omni[name]:.3f} | {native[name] / omni[name]:.2f} |")


if __name__ == "__main__":
    main()
