"""The native engine on a GPU, with random weights at the released sizes, made on the card.

    python -m benchmarks.hunyuan_gpu [--devices 0 1 2] [--compile] [--profile] [--short]

Where all 32 layers do not fit, it runs two shallower models, extends the line between them, and says so.
`--toy` only checks the command itself, on a CPU.
"""

import argparse
import json
import math
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from pipelines.contract import Request, Result, Thought
from pipelines.engines.native.engine import NativeEngine
from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.config import Config
from pipelines.hunyuan.denoise import Canvas, denoise
from pipelines.hunyuan.prompt import Prompt, prefill
from pipelines.hunyuan.relay import relay
from pipelines.settings import ArSettings, DitSettings, Task
from prompt_utils.presets import find_preset

PARITY = Path(__file__).parents[1] / "tests/data/hunyuan_parity/checkpoint"
TOY = json.loads((PARITY / "config.json").read_bytes())
RELEASED = TOY | {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_head_dim": 128,
    "num_experts": 64,
    "moe_topk": 8,
    "num_shared_expert": 1,
    "moe_intermediate_size": 3072,
    "vocab_size": 133120,
    "image_base_size": 1024,
    "patch_embed_hidden_dim": 1024,
    "vae": TOY["vae"]
    | {"block_out_channels": [128, 256, 512, 1024, 1024], "latent_channels": 32, "layers_per_block": 2},
}
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}  # bfloat16
WORKING_MEMORY = 24e9  # On each card: caches, activations, the VAE and the embeddings.


def random_tensor(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The same for the same name, and scaled so that activations keep their size."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device=device)
    if len(shape) == 1:
        return 0.1 * noise + name.endswith("weight")
    return noise if name == "model.wte.weight" else noise / math.sqrt(math.prod(shape[1:]))


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.raw = arguments, TOY if arguments.toy else RELEASED
        self.config = Config.parse(self.raw)
        self.steps, self.system_tokens, self.thought_tokens = (50, 1200, 500)
        if arguments.toy:
            self.steps, self.system_tokens, self.thought_tokens = 2, 20, 5
        elif arguments.short:
            self.steps, self.thought_tokens = 4, 32

    def layers_that_fit(self, quantization: str | None) -> int:
        if self.arguments.toy:
            return 2 if quantization is None else 3
        hidden, moe = self.config.hidden, self.config.layers[0]
        layer = 3 * hidden * moe.width * (moe.experts * (1 if quantization else 2) + 2) + 5 * hidden**2
        free = min(torch.cuda.mem_get_info(device)[0] for device in self.arguments.devices)
        each = min(
            int((free - WORKING_MEMORY) // layer), 4 if self.arguments.short else len(self.config.layers)
        )
        return min(len(self.config.layers), each * len(self.arguments.devices))

    @contextmanager
    def loaded(self, layers: int, quantization: str | None) -> Iterator[tuple[NativeEngine, Task]]:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(PARITY, folder, dirs_exist_ok=True)
            Path(folder, "config.json").write_text(json.dumps(self.raw | {"num_hidden_layers": layers}))
            shared = {"model": folder, "dtype": "bfloat16", "quantization": quantization}
            shared |= {"devices": self.arguments.devices, "options": {"compile": self.arguments.compile}}
            task = Task(
                find_preset("text2img", "think"),
                ArSettings(**shared, max_tokens=self.thought_tokens),
                DitSettings(**shared, steps=self.steps, guidance=2.5, batch_size=self.arguments.batch_size),
                system_prompt="S" * self.system_tokens,  # This tokenizer has a token for each byte.
                platform="cpu" if self.arguments.toy else "cuda",
            )
            with closing(NativeEngine(task, random_tensor)) as engine:
                yield engine, task

    def run(self, engine: NativeEngine, task: Task, rows: int) -> tuple[float, list[Result]]:
        """GPU-seconds. A result is on the host, so the devices have finished."""
        thought = Thought(think="T" * self.thought_tokens)
        requests = [
            Request((row, 0), row, f"A lighthouse, number {row}.", thought=thought) for row in range(rows)
        ]
        start = time.perf_counter()
        results = list(engine.stream(requests, task))
        if errors := [result.error for result in results if result.error]:
            raise SystemExit(errors[0])
        return (time.perf_counter() - start) * len(self.arguments.devices), results

    def seconds(self, layers: int, quantization: str | None) -> torch.Tensor:
        """GPU-seconds per image, with its prefix and its VAE, and per thought."""
        images = self.arguments.batch_size * len(self.arguments.devices) * (1 if self.arguments.toy else 2)
        with self.loaded(layers, quantization) as (engine, task):
            short = replace(task, ar=replace(task.ar, max_tokens=4), dit=replace(task.dit, steps=2))
            self.run(engine, short, self.arguments.batch_size)
            if self.arguments.profile:
                with torch.profiler.profile() as profile:
                    self.run(engine, replace(short, ar=None), self.arguments.batch_size)
                print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=25))
            drawing, _ = self.run(engine, replace(task, ar=None), images)
            writing, results = self.run(engine, replace(task, dit=None), 32)
        thoughts = sum(result.output_tokens for result in results) / self.thought_tokens
        return torch.tensor([drawing / images, writing / thoughts])

    def at_full_depth(self, quantization: str | None) -> tuple[torch.Tensor, str]:
        layers, full = self.layers_that_fit(quantization), len(self.config.layers)
        seconds = self.seconds(layers, quantization)
        if layers == full:
            return seconds, f"all {full} layers"
        fewer = max(layers // 2, len(self.arguments.devices))
        per_layer = (seconds - self.seconds(fewer, quantization)) / (layers - fewer)
        return seconds + per_layer * (full - layers), f"scaled up from {fewer} and {layers} layers"

    def flops_per_image(self) -> float:
        """The decoder's matrix products in the steps alone, so the share of the peak errs low."""
        config, moe = self.config, self.config.layers[0]
        tokens = (self.raw["image_base_size"] // 16) ** 2
        keys = tokens + self.system_tokens + self.thought_tokens
        attention = (
            2 * config.head_dim * (config.hidden * (config.heads + config.kv_heads) + config.heads * keys)
        )
        experts = 3 * config.hidden * moe.width * (moe.top_k + moe.shared_experts)
        return 2 * (attention + experts) * len(config.layers) * tokens * 2 * self.steps

    @torch.inference_mode()
    def outputs(self, layers: int, quantization: str | None) -> list[torch.Tensor]:
        """The logits after a prompt, and the first step's velocity."""
        with self.loaded(layers, quantization) as (engine, _):
            model, side = engine.model, self.raw["image_base_size"]
            prefixes, hidden = prefill(model.decoder, [Prompt(tuple(range(256)))], [Cache()])
            noise = model.noise((side, side), torch.Generator(model.device).manual_seed(0))
            canvas = Canvas(model.image_head, prefixes, noise, steps=1, guidance=1, shift=3)
            list(relay([denoise(model.decoder, [canvas])], model.decoder.devices))
            return [model.decoder.logits(hidden).cpu(), (noise - canvas.latents).cpu()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--devices", type=int, nargs="+", default=[0])
    parser.add_argument("--batch-size", type=int, default=2, help="dit.batch_size")
    parser.add_argument(
        "--peak-tflops", type=float, help="the card's dense bfloat16 peak, if it is not known here"
    )
    parser.add_argument("--compile", action="store_true", help="options.compile")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels of two steps")
    parser.add_argument(
        "--short", action="store_true", help="4 steps and 32 tokens, on at most 4 layers a card"
    )
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("there is no GPU here. --toy checks the command on a CPU.")
    card = "a CPU, at toy sizes" if arguments.toy else torch.cuda.get_device_name(arguments.devices[0])
    peak = arguments.peak_tflops or next(
        (value for name, value in PEAK_TFLOPS.items() if name in card), math.nan
    )
    benchmark = Benchmark(arguments)
    layers = benchmark.layers_that_fit(None)
    if layers < 2 * len(arguments.devices):
        parser.error("each card needs about 35 GB free.")

    print(f"{len(arguments.devices)} x {card}, torch {torch.__version__}, {benchmark.steps} guided steps")
    print(f"| | GPU-s per image | GPU-s per {benchmark.thought_tokens} thought tokens | of bfloat16 peak | |")
    print("|---|---|---|---|---|")
    for quantization in (None, "fp8"):
        (image, thought), basis = benchmark.at_full_depth(quantization)
        share = benchmark.flops_per_image() / image / (peak * 1e12)
        print(
            f"| {quantization or 'bfloat16'} | {image:.2f} | {thought:.2f} | {share:.0%} | {basis} |",
            flush=True,
        )
    pairs = zip(benchmark.outputs(layers, None), benchmark.outputs(layers, "fp8"), strict=True)
    logits, velocity = ((coarse - plain).norm() / plain.norm() for plain, coarse in pairs)
    print(f"FP8's error against bfloat16, {layers} layers: logits {logits:.1%}, velocity {velocity:.1%}")


if __name__ == "__main__":
    main()
