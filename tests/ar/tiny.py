"""Tiny random checkpoints of real classes, and helpers that run an engine on them."""

import os
import random
import shutil
from pathlib import Path

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from pipelines.contract import Request
from pipelines.settings import ArSettings, Task
from prompt_utils.presets import find_preset

PLATFORM = os.environ.get("GENBATCH_TEST_PLATFORM", "cpu")
DEVICE = "cuda" if PLATFORM == "rocm" else PLATFORM
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)
THINKS_BY_DEFAULT = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
# Like Qwen3's: tools come first, and calls are JSON between tags.
USES_TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    + CHATML.replace(
        "<|im_end|>",
        "{% for call in m.tool_calls or [] %}<tool_call>"
        '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
        "</tool_call>{% endfor %}<|im_end|>",
    ).replace("<|im_start|>assistant{{ '\\n' }}", "")
    + (
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
    )
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today", "parameters": CITY}}]
CALL = {
    "id": "call00000",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
TOOL_TURNS = [
    {"role": "user", "content": "red"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00000", "content": "blue"},
]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["red", "blue"]}},
    "required": ["a"],
    "additionalProperties": False,
}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "colour", "schema": SCHEMA}}
ALWAYS_THINKS = CHATML + "<think>{{ '\\n' }}"
# Like gpt-oss: every marker is a special token, the channels' names are plain words, no switch turns thinking
# off, and the prompt ends inside a header.
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|constrain|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
HUNYUAN = {
    "image_start_token": "<｜hy_place▁holder▁no▁100｜>",
    "image_token": "<｜hy_place▁holder▁no▁102｜>",
    "image_end_token": "<｜hy_place▁holder▁no▁101｜>",
}
OCR_BEGIN, OCR_SYSTEM_END, OCR_USER_END, OCR_ANSWER_END = (
    f"<｜hy_{name}｜>" for name in ("begin▁of▁sentence", "place▁holder▁no▁3", "User", "Assistant")
)
# Like HunyuanOCR's own: only a user's turn may be a list. A system turn that is one comes out empty, and an
# answer that is one is printed by Python. Each role's token follows its turn. A later system turn is lost.
OCR = (
    OCR_BEGIN + "{% for m in messages %}{% if m.role == 'system' and loop.first %}"
    "{{ m.content if m.content is string }}" + OCR_SYSTEM_END + "{% elif m.role == 'user' %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}" + "".join(HUNYUAN.values()) + "{% else %}{{ p.text }}{% endif %}"
    "{% endfor %}{% endif %}" + OCR_USER_END + "{% elif m.role == 'assistant' %}"
    "{{ m.content }}" + OCR_ANSWER_END + "{% endif %}{% endfor %}"
)
WORDS = "a photo of two red blue green circles squares on the left right user assistant system Yes No".split()  # noqa: SIM905
TEXT = {
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # Large, so that every token of a prompt sways the reply.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer(template=CHATML, special=(), thinks=True, **named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>", *special, *named.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), *WORDS], trainer)
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<pad>", extra_special_tokens=named
    )
    made.add_tokens(["<think>", "</think>"] * thinks)
    made.chat_template = template
    return made


def save(folder, loader, config, reader, stored=torch.bfloat16, **generation):
    torch.manual_seed(0)
    model = loader.from_config(config)
    # Many end tokens, so that rows finish at different steps.
    model.generation_config.update(**{"eos_token_id": [2, *range(370, 384)], **generation})
    model.to(stored).save_pretrained(folder)
    reader.save_pretrained(folder)
    return str(folder)


def text_model(folder, kind="llama", template=CHATML, generation=None, stored=torch.bfloat16, **config):
    config = transformers.AutoConfig.for_model(kind, **TEXT | config)
    loader = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    return save(folder, loader, config, tokenizer(template), stored, **generation or {})


def taught_model(folder, words, lessons, kind="llama", ends=("<|im_end|>",), **config):
    """A model trained until it continues each prompt in `lessons` with its reply."""
    torch.manual_seed(0)
    config = TEXT | {"initializer_range": 0.02, "eos_token_id": words.convert_tokens_to_ids(ends)} | config
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config))
    teach(model, words, lessons)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def teach(model, words, lessons):
    pairs = [(words.encode(prompt), words.encode(reply)) for prompt, reply in lessons]
    ids = pad_sequence([torch.tensor(prompt + reply) for prompt, reply in pairs], True)
    labels = pad_sequence([torch.tensor([-100] * len(prompt) + reply) for prompt, reply in pairs], True, -100)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(400):
        losses = cross_entropy(model(ids).logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        if losses.max() < 0.2:
            break
        losses.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses.max() < 0.2


def adapter(base, folder, seed=0, **config):
    """A PEFT LoRA that changes the replies."""
    import peft

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.5, "target_modules": "all-linear"} | config
    adapted = peft.get_peft_model(model, peft.LoraConfig(**config))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return str(folder)


def taught_harmony(folder, kind, **config):
    """Asked `red`, it thinks and says Yes. Kept from thinking, it says No."""
    asked = "<|start|>user<|message|>red" + NEXT
    lessons = [(asked, f"{ANALYSIS}two circles{NEXT}{FINAL}Yes<|return|>"), (asked + FINAL, "No<|return|>")]
    return taught_model(folder, tokenizer(HARMONY, HARMONY_TOKENS), lessons, kind, ["<|return|>"], **config)


def resaved(source, folder, change):
    file = Path(shutil.copytree(source, folder)) / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})
    return str(folder)


def prefixed(prefix):
    return lambda weights: {prefix + name: weight for name, weight in weights.items()}


def with_value_head(weights):
    return weights | {"v_head.summary.weight": torch.ones(1, 128)}


def vision_model(folder, kind):
    processor, config = _VISION_MODELS[kind](kind)
    return save(
        folder,
        transformers.AutoModelForImageTextToText,
        transformers.AutoConfig.for_model(kind, **config),
        processor,
    )


def _idefics3(kind):
    words = tokenizer(None, ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"])
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    template = CHATML.replace("IMAGE", "<image>")
    processor = transformers.Idefics3Processor(images, words, image_seq_len=4, chat_template=template)
    return processor, {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        "image_token_id": words.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
    }


def _llava(kind):
    words = tokenizer(None, image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(
        images, words, 8, "default", CHATML.replace("IMAGE", "<image>"), num_additional_image_tokens=1
    )
    vision = VISION | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    return processor, {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": vision,
        "image_token_index": words.image_token_id,
    }


def _gemma3(kind):
    words = tokenizer(None, boi_token="<start_of_image>", image_token="<soft>", eoi_token="<end_of_image>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, words, CHATML.replace("IMAGE", "<start_of_image>"), 4)
    return processor, {
        "text_config": TEXT | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": VISION | {"image_size": 32, "patch_size": 8},
        "mm_tokens_per_image": 4,
        "image_token_index": words.image_token_id,
        "tie_word_embeddings": False,
    }


def _qwen(kind):
    names = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    words = tokenizer(None, names)
    third = kind.startswith("qwen3")
    family = "Qwen3VL" if third else "Qwen2_5_VL"
    images = transformers.Qwen2VLImageProcessor(
        patch_size=8, size={"shortest_edge": 256, "longest_edge": 4096}
    )
    videos = transformers.Qwen3VLVideoProcessor() if third else transformers.Qwen2VLVideoProcessor()
    template = CHATML.replace("IMAGE", "".join(names[:3]))
    processor = getattr(transformers, f"{family}Processor")(images, words, videos, chat_template=template)
    vision = {
        "hidden_size": 128,
        "intermediate_size": 32,
        "depth": 2,
        "num_heads": 2,
        "patch_size": 8,
        "out_hidden_size": 128,
    }
    text = TEXT | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 4, 4]}
    }
    if third:
        text["rope_parameters"]["mrope_interleaved"] = True
    if kind == "qwen3_5":
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        }
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
    if kind == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    vision |= {"deepstack_visual_indexes": [0]} if kind.startswith("qwen3_vl") else {"embed_dim": 32}
    keys = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
    return processor, {
        "text_config": text,
        "vision_config": vision,
        **dict(zip(keys, words.convert_tokens_to_ids(names), strict=True)),
    }


def hunyuan_processor(template=None):
    words = tokenizer(None, [OCR_BEGIN, OCR_SYSTEM_END, OCR_USER_END, OCR_ANSWER_END], **HUNYUAN)
    words.bos_token = OCR_BEGIN
    images = transformers.HunYuanVLImageProcessorPil(size={"shortest_edge": 1024, "longest_edge": 16384})
    return transformers.HunYuanVLProcessor(images, words, chat_template=template)


def _hunyuan(kind):
    processor = hunyuan_processor(OCR)
    return processor, {
        "text_config": TEXT
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 4, 4, 4]}},
        "vision_config": VISION | {"max_image_size": 128, "out_hidden_size": 128},
        "image_token_id": processor.image_token_id,
        "im_start_id": processor.image_start_token_id,
        "im_end_id": processor.image_end_token_id,
        "tie_word_embeddings": False,
    }


_VISION_MODELS = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3, "hunyuan_vl": _hunyuan}
_VISION_MODELS |= dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"], _qwen)


def task(model, modality="text2text", bot_task="auto", window=64, **ar):
    settings = ArSettings(model=model, **{"dtype": "float32", "max_tokens": 12, **ar})
    return Task(
        find_preset(modality, bot_task),
        settings,
        system_prompt=settings.system_prompt,
        platform=PLATFORM,
        window=window,
    )


def requests(count, longest=30):
    """Prompts of many lengths, some alike at the start and some the same throughout."""
    chance = random.Random(0)
    prompts = [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]
    for at in range(2, count, 3):
        prompts[at] = prompts[at - 1] + " left" * (at % 2)
    return [Request((at, 0), 100 + at, prompt) for at, prompt in enumerate(prompts)]


def picture(seed, size=(64, 48)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def picture_requests():
    """Three questions on each of: two images of one size, one of another, a pair, and none."""
    sets = [[picture(0)], [picture(1)], [picture(2, (32, 96))], [picture(0), picture(1)], []]
    asked = [
        (images, question)
        for images in sets
        for question in ("red circles", "red squares on the left", "Yes")
    ]
    return [Request((at, 0), at, question, images) for at, (images, question) in enumerate(asked)]


def run(engine, task, requests):
    results = sorted(engine.stream(iter(requests), task), key=lambda result: result.key)
    assert [result.key for result in results] == sorted(request.key for request in requests)
    return results


class Library:
    """transformers' own `generate`, on one row at a time."""

    def __init__(self, folder, lora=None):
        config = transformers.AutoConfig.from_pretrained(folder)
        self.sees = hasattr(config, "vision_config")
        kind = "ImageTextToText" if self.sees else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        self.model = (
            getattr(transformers, f"AutoModelFor{kind}")
            .from_pretrained(folder, dtype=torch.float32, use_kernels=False)
            .to(DEVICE)
        )
        if lora:
            import peft

            self.model = peft.PeftModel.from_pretrained(self.model, lora)
        self.reader = (
            transformers.AutoProcessor if self.sees else transformers.AutoTokenizer
        ).from_pretrained(folder)

    def inputs(self, request):
        if not self.reader.chat_template:
            return self.reader(request.prompt, return_tensors="pt").to(DEVICE)
        parts = [
            *({"type": "image", "image": image} for image in request.images),
            {"type": "text", "text": request.prompt},
        ]
        messages = [{"role": "user", "content": parts if self.sees else request.prompt}]
        if request.messages:
            images = iter(request.images)
            messages = [
                turn
                | {
                    "content": [
                        part | {"image": next(images)} if part["type"] == "image" else part
                        for part in turn["content"]
                    ]
                }
                for turn in request.messages
            ]
        if self.model.config.model_type == "hunyuan_vl":
            messages.insert(0, {"role": "system", "content": ""})  # As in all of Tencent's clients.
        return self.reader.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(DEVICE)

    def text(self, request, max_new_tokens=12, **settings):
        inputs = self.inputs(request)
        torch.manual_seed(request.seed)
        ids = self.model.generate(**inputs, max_new_tokens=max_new_tokens, **settings)[0]
        start = 1 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return self.reader.decode(ids[start:], skip_special_tokens=True)

    def assert_logprobs(self, request, result, count):
        tokens = result.token_logprobs
        assert len(tokens) == result.output_tokens
        ids = [*self.inputs(request)["input_ids"][0].tolist(), *(token["id"] for token in tokens)]
        with torch.no_grad():
            logits = self.model(torch.tensor([ids[:-1]], device=DEVICE)).logits[0, -len(tokens) :]
        for token, expected in zip(tokens, logits.log_softmax(-1).cpu(), strict=True):
            assert token["token"] == self.reader.decode([token["id"]])
            assert [rival["id"] for rival in token["top"]] == expected.topk(count).indices.tolist()
            for each in token, *token["top"]:
                assert abs(each["logprob"] - expected[each["id"]]) < 1e-4
