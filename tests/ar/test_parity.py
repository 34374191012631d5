"""The transformers engine writes what `generate` writes for each row alone, whatever the architecture.

GENBATCH_TEST_PLATFORM=cuda runs these tests on a card.
"""

from dataclasses import replace

import pytest
import torch
from transformers import WatermarkingConfig

from pipelines.contract import Request
from pipelines.engines.transformers import KIND, loading
from tests.ar import tiny

SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def assert_parity(folder, requests, fast, modality="text2text", library_settings=None, **ar):
    library = tiny.Library(folder)
    expected = [library.text(request, **library_settings or {}) for request in requests]
    assert len(set(expected)) > len(expected) / 3, "the model should be sensitive to its prompt"
    engine = KIND.load(tiny.task(folder, modality))
    runs = [(engine, 1), (engine, 8)]
    if tiny.PLATFORM == "cpu":
        with pytest.MonkeyPatch.context() as patch:  # A GPU gets the library's own linear layers.
            patch.setattr(loading, "speed_up_on_cpu", lambda model: None)
            runs.append((KIND.load(tiny.task(folder, modality)), 8))
        assert runs[-1][0].model.num_parameters() >= library.model.num_parameters()
    for engine, batch_size in runs:
        assert (engine.packed is not None) == fast
        assert engine.model.device.type == tiny.DEVICE
        results = tiny.run(engine, tiny.task(folder, modality, batch_size=batch_size, **ar), requests)
        # A random model may open a thought, which is then parsed out of `text`.
        assert [r.error or (r.text if r.think is None else r.reply) for r in results] == expected


@pytest.mark.parametrize(
    ("kind", "config", "fast"),
    [
        ("llama", {}, True),
        ("qwen3", {}, True),
        ("mistral", {"sliding_window": 6}, True),
        ("gemma3_text", SLIDING | {"tie_word_embeddings": False}, True),
        ("gpt2", {"tie_word_embeddings": False}, True),
        ("rwkv", {"attention_hidden_size": 128}, False),
        (
            "gemma2",
            SLIDING
            | {"tie_word_embeddings": False, "final_logit_softcapping": None, "initializer_range": 0.1},
            False,
        ),
        ("qwen3_5_text", LINEAR | {"layer_types": ["linear_attention", "full_attention"]}, False),
        (
            "t5",
            {"d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0, "initializer_factor": 4.0},
            False,
        ),
    ],
)
def test_greedy_text_equals_generate(tmp_path, kind, config, fast):
    folder = tiny.text_model(tmp_path, kind, None if kind in ("gpt2", "t5") else tiny.CHATML, **config)
    assert_parity(folder, tiny.requests(10), fast)


@pytest.mark.parametrize(
    "generation",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.5},
        {"do_sample": True, "min_p": 0.2, "no_repeat_ngram_size": 1, "min_new_tokens": 5},
        {
            "sequence_bias": [[[300], 4.0]],
            "bad_words_ids": [[301]],
            "encoder_repetition_penalty": 1.5,
            "min_length": 24,
            "forced_eos_token_id": 2,
        },
        {
            "encoder_no_repeat_ngram_size": 1,
            "suppress_tokens": [*range(3, 150)],
            "begin_suppress_tokens": [*range(150, 300)],
            "exponential_decay_length_penalty": (4, 1.5),
            "watermarking_config": WatermarkingConfig(),
        },
    ],
)
def test_the_checkpoints_sampling_equals_generate_under_the_rows_seed(tmp_path, generation):
    assert_parity(tiny.text_model(tmp_path, generation=generation), tiny.requests(10), True)


@pytest.mark.skipif(torch.backends.quantized.engine != "x86" or tiny.PLATFORM != "cpu", reason="needs FBGEMM")
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_are_held_in_half_the_memory_only_where_no_precision_is_lost(tmp_path, stored):
    folder = tiny.text_model(tmp_path, stored=stored, attention_bias=True)
    model, library = KIND.load(tiny.task(folder)).model, tiny.Library(folder).model
    assert (model.num_parameters() < library.num_parameters() / 2) == (stored != torch.float32)
    ids = torch.arange(40)[None]
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, library(ids).logits, atol=5e-5, rtol=0)
    torch.testing.assert_close(model.lm_head.weight, library.lm_head.weight, atol=1e-7, rtol=0)


@pytest.mark.vllm  # Its environment has compressed-tensors.
def test_a_quantized_checkpoint_equals_generate(tmp_path):
    from compressed_tensors import ModelCompressor, quantization

    folder = tiny.text_model(tmp_path, intermediate_size=128)
    model = tiny.Library(folder).model
    scheme = quantization.QuantizationConfig(config_groups={"W8A16": ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, scheme)
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.fill_(1 / 256)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert_parity(folder, tiny.requests(6), True)


def test_the_users_sampling_beats_a_greedy_checkpoint_on_the_general_path(tmp_path):
    folder = tiny.text_model(tmp_path, "bloom", tie_word_embeddings=False)
    settings = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 2.0}
    options = {"sampling": {"repetition_penalty": 2.0}}
    assert_parity(folder, tiny.requests(8), False, library_settings=settings, top_p=0.9, options=options)


@pytest.mark.parametrize(
    "kind",
    [
        "idefics3",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("llava", "gemma3")),
        *(
            pytest.param(kind, marks=pytest.mark.vision)
            for kind in ("qwen3_vl", "qwen3_vl_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "hunyuan_vl")
        ),
    ],
)
def test_answers_about_none_one_and_several_images_equal_generate(tmp_path, kind):
    assert_parity(tiny.vision_model(tmp_path, kind), tiny.picture_requests(), kind != "qwen3_5", "img2text")


@pytest.mark.parametrize("kind", ["idefics3", pytest.param("qwen3_vl", marks=pytest.mark.vision)])
def test_a_conversation_with_a_system_turn_and_images_in_several_turns_equals_generate(tmp_path, kind):
    def turn(role, text, images=0):
        return {"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}

    history = [turn("system", "two"), turn("user", "red", 1), turn("assistant", "Yes")]
    requests = [
        Request((at, 0), at, text, [tiny.picture(0), *later], [*history, turn("user", text, len(later))])
        for at, (text, later) in enumerate(
            [("left", [tiny.picture(1)]), ("left", [tiny.picture(2)]), ("right", [])]
        )
    ]
    assert_parity(tiny.vision_model(tmp_path, kind), requests, True, "img2text")


def test_a_prompt_read_over_several_steps_equals_generate(tmp_path):
    requests = tiny.requests(4)
    requests[1:3] = [replace(each, prompt="z" * 1100 + each.prompt) for each in requests[1:3]]
    assert_parity(tiny.text_model(tmp_path, max_position_embeddings=2048), requests, True)


@pytest.mark.slow
def test_a_real_chat_model_equals_generate():
    prompts = ["What is the capital of France?", "Count to five.", "写一首诗", "Name a colour."]
    requests = [
        replace(request, prompt=prompt) for request, prompt in zip(tiny.requests(4), prompts, strict=True)
    ]
    assert_parity("HuggingFaceTB/SmolLM2-135M-Instruct", requests, True)
