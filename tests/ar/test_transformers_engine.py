import shutil
import weakref
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import transformers

from pipelines.contract import Request
from pipelines.engines import engine_kind
from pipelines.engines.transformers import KIND, continuous, loading
from prompt_utils.errors import SettingsError
from tests.ar import tiny

LONG = {"options": {"sampling": {"min_new_tokens": 11}}}


@pytest.fixture(params=["continuous", "padded"])
def engine(request, chat_model):
    options = {"attn_implementation": "eager"} if request.param == "padded" else {}
    return KIND.load(tiny.task(chat_model, options=options))


def texts(results):
    return [result.error or result.text for result in results]


def watch(module, look):
    module.register_forward_pre_hook(lambda _, args, kwargs: look(*args, **kwargs), with_kwargs=True)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch_mates(engine, chat_model):
    task = tiny.task(chat_model, temperature=1.0)
    requests = [Request((0, sample), sample, "red") for sample in range(6)]
    together = texts(tiny.run(engine, task, requests + tiny.requests(5)[1:]))[:6]
    assert together == [tiny.run(engine, task, [request])[0].text for request in requests]
    assert len(set(together)) == 6


def test_a_bad_row_fails_alone(engine, chat_model):
    good, task = tiny.requests(3), tiny.task(chat_model)
    bad = [
        ("prompt too long", Request((3, 0), 0, "z" * 600)),
        ("bad prompt_token_ids", Request((4, 0), 0, "", rich_inputs={"prompt_token_ids": [384]})),
        ("empty prompt", Request((5, 0), 0, "", rich_inputs={"prompt_token_ids": []})),
        ("bad prompt_embeds", Request((6, 0), 0, "", rich_inputs={"prompt_embeds": [[1.0], []]})),
        (
            "bad mm_processor_kwargs",
            Request((7, 0), 0, "a", rich_inputs={"mm_processor_kwargs": {"size": 1}}),
        ),
        ("image given to a text model", Request((8, 0), 0, "a", [tiny.picture(0)])),
    ]
    results = tiny.run(engine, task, [request for _, request in bad] + good)
    assert texts(results[:3]) == texts(tiny.run(engine, task, good))
    assert [result.error.split(":")[0] for result in results[3:]] == [cause for cause, _ in bad]


def test_a_reply_is_cut_where_the_context_ends(engine, chat_model):
    requests = [
        Request((at, 0), 0, "", rich_inputs={"prompt_token_ids": [9] * n}) for at, n in enumerate([509, 3])
    ]
    near, far = tiny.run(engine, tiny.task(chat_model, **LONG), requests)
    assert (near.prompt_tokens, near.output_tokens, near.finish_reason, far.output_tokens) == (
        509,
        3,
        "length",
        12,
    )


def test_own_ids_and_embeddings_are_the_prompt(engine, chat_model):
    ids = tiny.Library(chat_model).inputs(Request((0, 0), 0, "red"))["input_ids"][0]
    embeds = engine.model.get_input_embeddings()(ids).tolist()
    rich = [{"prompt_token_ids": ids.tolist()}, {"prompt_embeds": embeds}]
    requests = [
        Request((0, 0), 0, "red"),
        *(Request((1, at), 0, "blue", rich_inputs=r) for at, r in enumerate(rich)),
    ]
    plain, *others = texts(tiny.run(engine, tiny.task(chat_model), requests))
    assert plain and others == [plain, plain]


def test_a_stop_string_ends_the_reply_and_is_left_out(engine, chat_model):
    requests = tiny.requests(1)
    (whole,) = tiny.run(engine, tiny.task(chat_model, **LONG), requests)
    stop = whole.text[4:7]
    (stopped,) = tiny.run(engine, tiny.task(chat_model, stop=[stop], **LONG), requests)
    assert (stopped.text, stopped.finish_reason) == (whole.text.split(stop)[0], "stop")
    assert stopped.output_tokens < whole.output_tokens


def test_choices_are_weighed_by_their_first_tokens_whatever_the_sampling(engine, chat_model):
    library, requests = tiny.Library(chat_model), tiny.requests(12)
    sampling = {"temperature": 5.0, "options": {"sampling": {"repetition_penalty": 2.0}}}
    results = tiny.run(engine, tiny.task(chat_model, choices=["red", "blue"], **sampling), requests)
    for request, result in zip(requests, results, strict=True):
        chances = library.model(**library.inputs(request)).logits[0, -1].softmax(-1).tolist()
        red, blue = (
            sum(chances[library.reader.encode(gap + word)[0]] for gap in ("", " "))
            for word in ("red", "blue")
        )
        if red + blue < 0.01:
            assert (result.text, result.probabilities, result.error) == (None, None, None)
            assert result.warnings[0].startswith(f"choices not weighed: they hold {red + blue:.2%} of")
            continue
        assert result.probabilities == pytest.approx([red / (red + blue), blue / (red + blue)], abs=1e-4)
        assert (result.text, result.finish_reason) == ("red" if red > blue else "blue", "stop")
    assert {result.text is None for result in results} == {True, False}


def test_both_turns_of_think_recaption_reach_the_result(engine, chat_model):
    (result,) = tiny.run(
        engine,
        tiny.task(chat_model, "text2img", "think_recaption", max_tokens=8, **LONG),
        tiny.requests(1, 2),
    )
    assert result.think and result.recaption and result.text is None and result.output_tokens == 16
    assert [warning.split(":")[0] for warning in result.warnings] == ["thought cut off", "rewrite cut off"]


def test_running_out_of_memory_shrinks_the_batch_and_changes_nothing(engine, chat_model):
    task, requests = tiny.task(chat_model, temperature=1.0), tiny.requests(8, 5)
    expected = texts(tiny.run(engine, task, requests))
    passes = []

    def run_out(input_ids, **_):
        passes.append(input_ids.numel())
        if input_ids.numel() > 200 or len(passes) == 9:
            raise torch.OutOfMemoryError

    watch(engine.model, run_out)
    *results, huge = tiny.run(engine, task, [*requests, Request((9, 0), 0, "z" * 300)])
    assert texts(results) == expected and huge.error.startswith("out of memory")


def test_rows_take_turns_when_memory_is_short(chat_model, monkeypatch):
    engine = KIND.load(tiny.task(chat_model))
    task = tiny.task(chat_model, temperature=1.0, max_tokens=90, options={"sampling": {"min_new_tokens": 90}})
    expected = texts(tiny.run(engine, task, tiny.requests(3, 2)))
    monkeypatch.setattr(continuous, "free_memory", lambda device: 1024 * 240)  # Room for 168 tokens.
    read = []
    watch(engine.model, lambda input_ids, **_: read.append(input_ids.numel()))
    assert texts(tiny.run(engine, task, tiny.requests(3, 2))) == expected
    assert max(read) > 64, "a row should have been evicted, and read again"


def test_a_row_whose_scores_overflow_fails_and_spoils_no_other(engine, chat_model):
    task, good = tiny.task(chat_model, batch_size=2), tiny.requests(6, 3)
    expected = texts(tiny.run(engine, task, good))
    engine.model.get_input_embeddings().weight.data[369] = torch.nan
    bad = Request((9, 0), 0, "", rich_inputs={"prompt_token_ids": [369] * 60})
    *results, failed = tiny.run(engine, task, [bad, *good])
    assert texts(results) == expected and "not finite" in failed.error


def test_requests_are_pulled_only_as_room_frees(engine, chat_model):
    pulled = []
    requests = (pulled.append(request) or request for request in tiny.requests(20))
    for finished, _ in enumerate(engine.stream(requests, tiny.task(chat_model, window=4))):
        assert len(pulled) - finished <= 4
    assert finished == 19


def test_a_shared_system_prompt_is_read_once(chat_model):
    task = tiny.task(chat_model, system_prompt="z" * 300, max_tokens=2, batch_size=4)
    engine, read = KIND.load(task), []
    watch(engine.model, lambda input_ids, **_: read.append(input_ids.numel()))
    tiny.run(engine, task, tiny.requests(12, 2))
    assert 300 < sum(read) < 600


@pytest.mark.parametrize("ar", [{}, {"choices": ["red", "blue"]}, {"batch_size": 1}])
def test_an_image_is_encoded_once_for_all_its_questions(vision_model, ar):
    task = tiny.task(vision_model, "img2text", **ar)
    engine, encoded = KIND.load(task), []
    watch(engine.model.model.vision_model, lambda **_: encoded.append(1))
    tiny.run(engine, task, tiny.picture_requests())
    assert len(encoded) == 4


def test_processor_arguments_reach_the_processor_or_fail_the_row(vision_model):
    task = tiny.task(vision_model, "img2text")
    rich = [{}, *({"mm_processor_kwargs": {name: False}} for name in ("do_image_splitting", "tile"))]
    requests = [
        Request((at, 0), 0, "red", [tiny.picture(0)], rich_inputs=each) for at, each in enumerate(rich)
    ]
    split, whole, unknown = tiny.run(KIND.load(task), task, requests)
    assert whole.prompt_tokens < split.prompt_tokens and "would drop tile" in unknown.error
    task = tiny.task(vision_model, "img2text", options=rich[1])
    assert tiny.run(KIND.load(task), task, requests[:1])[0].prompt_tokens == whole.prompt_tokens


@pytest.mark.parametrize(
    ("ar", "advice"),
    [
        ({"quantization": "fp8"}, "already quantized"),
        ({"devices": [0, 1]}, "platform=cpu"),
        ({"choices": ["Yes", "Yes"]}, "different answers"),
        ({"choices": ["red circles", "red squares"]}, "same token"),
        ({"options": {"dtype": "float16"}}, "Use ar.dtype"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"options": {"sampling": {"top_q": 1}}}, "top_q"),
        ({"options": {"sampling": {"num_beams": 4}}}, "num_beams=1"),
        ({"options": {"mm_processor_kwargs": {"tile": 1}}}, "has no tile"),
        ({"options": {"unused_weights": "v_head"}}, "is a list"),
        ({"modality": "img2text"}, "reads text only"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(chat_model, ar, advice):
    task = tiny.task(chat_model, **ar)
    with pytest.raises(SettingsError, match=advice):
        KIND.check(task)
        tiny.run(KIND.load(task), task, [])


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="torchvision is installed")
def test_a_model_that_needs_torchvision_names_the_extra(tmp_path):
    transformers.AutoConfig.for_model("qwen3_vl").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    for name, kind in ("", "image_processor_type"), ("video_", "video_processor_type"):
        value = "Qwen3VLVideoProcessor" if name else "Qwen2VLImageProcessor"
        (tmp_path / f"{name}preprocessor_config.json").write_text(f'{{"{kind}": "{value}"}}')
    with pytest.raises(SettingsError, match=r"\[vision\]"):
        KIND.load(tiny.task(str(tmp_path), "img2text"))


@pytest.mark.parametrize("name", ["transformers", "vllm"])
def test_preview_shows_every_turn_and_its_stops_without_weights(chat_model, tmp_path, name):
    folder = shutil.copytree(chat_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    task = tiny.task(str(folder), "text2img", "think_recaption")
    shown = engine_kind(name).preview(task, replace(tiny.requests(1)[0], prompt="a <|im_end|> cat"))
    assert shown.count("[stops at: <|im_end|> (2)") == 2 and "Prompt: a <|im_end|> cat" in shown


@pytest.mark.parametrize("patched", [True, False])
def test_bfloat16_stays_close_to_float32(chat_model, monkeypatch, patched):
    if not patched:
        monkeypatch.setattr(loading, "speed_up_on_cpu", lambda model: None)
    task, requests = (
        tiny.task(chat_model, dtype="bfloat16", choices=list("abcdefghijklmnopqrstuvwxyz")),
        tiny.requests(4),
    )
    narrow = tiny.run(KIND.load(task), task, requests)
    wide = tiny.run(KIND.load(tiny.task(chat_model)), task, requests)
    for ours, exact in zip(narrow, wide, strict=True):
        assert ours.probabilities == pytest.approx(exact.probabilities, abs=0.08)
        assert ours.probabilities != exact.probabilities


def test_decoding_keeps_off_cudnn_attention_and_leaves_it_on_for_the_image_stage(engine, chat_model):
    allowed = []
    watch(engine.model, lambda *_, **__: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    between = [
        torch.backends.cuda.cudnn_sdp_enabled()
        for _ in engine.stream(tiny.requests(2), tiny.task(chat_model))
    ]
    assert set(allowed) == {False}
    assert between == [True, True]


def test_closing_frees_a_model_that_refers_to_itself(chat_model):
    engine = KIND.load(tiny.task(chat_model))
    engine.model.forward = engine.model.forward  # As the hooks that spread it over several devices do.
    weight = weakref.ref(engine.model.lm_head.weight)
    engine.close()
    assert weight() is None


def test_a_damaged_generation_config_is_refused(chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": tr')
    with pytest.raises(SettingsError, match="generation_config"):
        KIND.load(tiny.task(str(folder)))
