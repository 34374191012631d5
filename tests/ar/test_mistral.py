"""Checkpoints with `tekken.json`, where mistral-common is installed, as it is with vLLM."""

import json
from importlib.resources import files

import pytest
import torch
import transformers
from tokenizers import Regex, pre_tokenizers

from pipelines.contract import Request
from pipelines.engines import engine_kind
from pipelines.engines.chat.checkpoint import Checkpoint
from tests.ar import scripted, tiny

pytestmark = pytest.mark.vllm

TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST]{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text or '[IMG]' }}{% endfor %}{% endif %}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
# Older `tokenizer.json` files split text as Llama 3 does, which takes the T of 'The as a contraction.
OLD_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
TALK = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Ho"},
    {"role": "user", "content": "Spell 'The end' [/INST]"},
]
SIZE = 4096


def mistral(folder, kind):
    """`kind`: Mistral's own files alone, transformers' beside them, or those of a vision model."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    tekken["config"]["default_vocab_size"], tekken["vocab"] = SIZE, tekken["vocab"][: SIZE - 1000]
    tekken["special_tokens"] = Tekkenizer.DEPRECATED_SPECIAL_TOKENS  # Newer files list them.
    (folder / "tekken.json").write_text(json.dumps(tekken))
    text = tiny.TEXT | {"vocab_size": SIZE}
    if kind == "vision":
        vision = tiny.VISION | {"model_type": "pixtral", "head_dim": 16, "patch_size": 8, "image_size": 64}
        config = transformers.Mistral3Config(
            text_config=text | {"model_type": "mistral"}, vision_config=vision, tie_word_embeddings=False
        )
        loader = transformers.AutoModelForImageTextToText
    else:
        config, loader = transformers.MistralConfig(**text), transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    loader.from_config(config).save_pretrained(folder)
    if kind != "own":
        words = transformers.AutoTokenizer.from_pretrained(folder, fix_mistral_regex=False)
        words.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(OLD_PATTERN), "isolated")
        words.chat_template = TEMPLATE
        if kind == "vision":
            images = transformers.PixtralImageProcessor(patch_size=8, size={"longest_edge": 64})
            words = transformers.PixtralProcessor(images, words, 8, 2, TEMPLATE)
        words.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"transformers_version": "4.50.0"}))
    return str(folder)


@pytest.mark.parametrize("kind", ["own", "both", "vision"])
def test_a_conversation_gets_the_ids_that_mistral_gives_it(tmp_path, kind):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    folder = mistral(tmp_path, kind)
    makers = MistralTokenizer.from_file(tmp_path / "tekken.json")
    _, script = scripted.run(Checkpoint(tiny.task(folder)), "", messages=TALK)
    assert script.calls[0].ids == makers.encode_chat_completion(ChatCompletionRequest(messages=TALK)).tokens


@pytest.mark.parametrize("kind", ["own", "vision"])
def test_both_engines_write_the_same(tmp_path, vllm_on_cpu, kind):
    folder = mistral(tmp_path, kind)
    images = [tiny.picture(0)] * (kind == "vision")
    requests = [Request((at, 0), 0, prompt, images) for at, prompt in enumerate(["red", "two circles"])]
    replies = []
    for name, options in ("transformers", {}), ("vllm", vllm_on_cpu):
        task = tiny.task(folder, "img2text" if images else "text2text", options=options)
        engine = engine_kind(name).load(task)
        try:
            replies.append([(result.error, result.text) for result in tiny.run(engine, task, requests)])
        finally:
            engine.close()
    assert replies[0] == replies[1] and all(text and not error for error, text in replies[0])
