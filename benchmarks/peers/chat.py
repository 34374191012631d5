"""Greedy chat with transformers' `generate` or `generate_batch`, or with vLLM's `LLM`."""

import json
import sys
from pathlib import Path

from PIL import Image

from benchmarks.peers.script import read_rows, warm


def conversation(row: dict) -> list[dict]:
    if "image" not in row:
        return [{"role": "user", "content": row["prompt"]}]
    parts = [{"type": "image", "image": Image.open(row["image"])}, {"type": "text", "text": row["prompt"]}]
    return [{"role": "user", "content": parts}]


def load_generate(model_id: str, max_tokens: int, has_images: bool):
    import transformers

    loader = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(model_id, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(model_id, padding_side="left")
    padding = {"processor_kwargs": {"padding": True}} if has_images else {"padding": True}

    def answer(rows: list[dict]) -> list[str]:
        order, texts = sorted(range(len(rows)), key=lambda row: len(rows[row]["prompt"])), {}
        for start in range(0, len(rows), 32):
            batch = order[start : start + 32]
            inputs = processor.apply_chat_template(
                [conversation(rows[row]) for row in batch],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                **padding,
            )
            ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
            replies = processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            texts.update(zip(batch, replies, strict=True))
        return [texts[row] for row in range(len(rows))]

    return answer


def load_generate_batch(model_id: str, max_tokens: int, has_images: bool):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    config = transformers.GenerationConfig(
        max_new_tokens=max_tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id
    )
    # Its default sizes are for a GPU, and take most of a CPU's memory.
    batching = transformers.ContinuousBatchingConfig(block_size=16, num_blocks=1024, max_batch_tokens=256)

    def answer(rows: list[dict]) -> list[str]:
        ids = tokenizer.apply_chat_template(list(map(conversation, rows)), add_generation_prompt=True)[
            "input_ids"
        ]
        outputs = model.generate_batch(ids, config, continuous_batching_config=batching, progress_bar=False)
        return [tokenizer.decode(out.generated_tokens, skip_special_tokens=True) for out in outputs.values()]

    return answer


def load_vllm(model_id: str, max_tokens: int, has_images: bool):
    from transformers import AutoProcessor
    from vllm import LLM, SamplingParams

    llm, processor = (
        LLM(model_id, dtype="float32", enforce_eager=True),
        AutoProcessor.from_pretrained(model_id),
    )

    def request(row: dict) -> dict:
        prompt = processor.apply_chat_template(conversation(row), add_generation_prompt=True, tokenize=False)
        return {"prompt": prompt} | (
            {"multi_modal_data": {"image": Image.open(row["image"])}} if has_images else {}
        )

    def answer(rows: list[dict]) -> list[str]:
        outputs = llm.generate(list(map(request, rows)), SamplingParams(temperature=0, max_tokens=max_tokens))
        return [output.outputs[0].text for output in outputs]

    return answer


def main(out: str, way: str, model_id: str, prompts: str, max_tokens: str) -> None:
    rows = read_rows(prompts)
    answer = globals()[f"load_{way}"](model_id, int(max_tokens), "image" in rows[0])
    with warm(out, len(rows)):
        Path(out, "texts.json").write_text(json.dumps(answer(rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
