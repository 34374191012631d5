"""Tokens per second on the transformers engine under a JSON schema: against none, and against `generate`."""

import argparse
import json
import time
from collections import defaultdict
from statistics import median

import llguidance
import llguidance.hf
import llguidance.numpy
import torch
import transformers

from benchmarks.inputs import questions
from benchmarks.text import TEXT_MODEL, download
from pipelines.contract import Request
from pipelines.engines import engine_kind
from pipelines.settings import ArSettings, Task
from prompt_utils.presets import find_preset

FIELDS = {
    "topic": {"type": "string", "maxLength": 40},
    "level": {"enum": ["easy", "medium", "hard"]},
    "answer": {"type": "string"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
Replies = tuple[list[str], int]  # The texts, and their tokens in all.


class Generate:
    """Batches of 32 prompts of similar length, with llguidance in a logits processor."""

    def __init__(self, folder: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA)
        self.matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(self.tokenizer), grammar)

    def __call__(self, prompts: list[str], max_tokens: int) -> Replies:
        texts, tokens = [], 0
        for start in range(0, len(prompts), 32):
            for ids in self.batch(prompts[start : start + 32], max_tokens):
                tokens += ids.index(end) + 1 if (end := self.tokenizer.eos_token_id) in ids else len(ids)
                texts.append(self.tokenizer.decode(ids, skip_special_tokens=True))
        return texts, tokens

    def batch(self, prompts: list[str], max_tokens: int) -> list[list[int]]:
        talks = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = self.tokenizer.apply_chat_template(
            talks, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        start, matchers = inputs["input_ids"].shape[1], [self.matcher.deep_copy() for _ in prompts]
        mask = llguidance.numpy.allocate_token_bitmask(len(prompts), self.model.config.vocab_size)

        def constrain(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            for row, matcher in enumerate(matchers):
                if ids.shape[1] > start and not matcher.is_stopped():
                    matcher.consume_token(int(ids[row, -1]))
                llguidance.numpy.fill_next_token_bitmask(matcher, mask, row)
            llguidance.numpy.apply_token_bitmask_inplace(logits.numpy(), mask)
            return logits

        ids = self.model.generate(
            **inputs, max_new_tokens=max_tokens, do_sample=False, logits_processor=[constrain]
        )
        return ids[:, start:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    folder, prompts = download(TEXT_MODEL), sorted(questions(options.prompts, 0), key=len)

    def task(schema: str | None) -> Task:
        ar = ArSettings(
            folder, dtype="float32", max_tokens=options.max_tokens, temperature=0, json_schema=schema
        )
        return Task(find_preset("text2text", "auto"), ar, window=512)

    def ours(schema: str | None) -> Replies:
        requests = [Request((row, 0), 0, prompt) for row, prompt in enumerate(prompts)]
        results = sorted(engine.stream(requests, task(schema)), key=lambda result: result.key)
        return [result.text for result in results], sum(result.output_tokens for result in results)

    engine, generate = engine_kind("transformers").load(task(json.dumps(SCHEMA))), Generate(folder)
    contenders = {
        "schema": lambda: ours(json.dumps(SCHEMA)),
        "plain": lambda: ours(None),
        "generate": lambda: generate(prompts, options.max_tokens),
    }
    rates, replies = defaultdict(list), {}
    for _ in range(options.rounds):
        for name, work in contenders.items():
            wall, cpu = time.perf_counter(), time.process_time()
            replies[name], tokens = work()
            rates[name].append(
                (tokens, tokens / (time.perf_counter() - wall), tokens / (time.process_time() - cpu))
            )
    medians = {name: [median(each) for each in zip(*found, strict=True)] for name, found in rates.items()}
    print(f"{'':10}{'tokens':>8}{'/s':>8}{'/CPU s':>8}  the schema's rates over these")
    for name, (tokens, wall, cpu) in medians.items():
        ratios = f"{medians['schema'][1] / wall:.2f}x {medians['schema'][2] / cpu:.2f}x"
        print(f"{name:10}{tokens:8.0f}{wall:8.1f}{cpu:8.1f}  {ratios}")
    same = sum(map(str.__eq__, replies["schema"], replies["generate"]))
    print(f"{same} of {len(prompts)} replies equal generate's")


if __name__ == "__main__":
    main()
