"""Real vLLM on this CPU, with tiny random models. Starting it is slow, so tests share an engine."""

import json
from dataclasses import replace

import psutil
import pytest

from pipelines.contract import Request
from pipelines.engines.vllm import KIND
from prompt_utils.errors import SettingsError
from tests.ar import tiny

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("vllm_on_cpu")]


def texts(results):
    return [result.error or result.text for result in results]


class TestText:
    @pytest.fixture(scope="class")
    def model(self, tmp_path_factory):
        return tiny.text_model(tmp_path_factory.mktemp("chat"), generation={"repetition_penalty": 1.3})

    @pytest.fixture(scope="class")
    def engine(self, model):
        options = {"enforce_eager": True, "enable_prompt_embeds": True}
        engine = KIND.load(replace(tiny.task(model, batch_size=8, options=options), may_get_lora=True))
        yield engine
        engine.close()

    def test_greedy_text_keeps_the_checkpoints_penalty_and_equals_transformers(self, engine, model):
        library, requests = tiny.Library(model), tiny.requests(20)
        expected = [library.text(request, 20) for request in requests]
        assert expected != [library.text(request, 20, repetition_penalty=1.0) for request in requests]
        task = tiny.task(model, max_tokens=20)
        assert texts(tiny.run(engine, task, requests)) == expected
        assert [tiny.run(engine, task, [request])[0].text for request in requests[:4]] == expected[:4]

    def test_a_sample_equals_vllm_called_directly_with_its_seed(self, engine, model):
        from vllm import SamplingParams

        requests = [Request((0, sample), sample, "red") for sample in range(8)]
        sampled = texts(tiny.run(engine, tiny.task(model, temperature=0.9), requests))
        assert len(set(sampled)) > 4
        for request, text in zip(requests, sampled, strict=True):
            params = SamplingParams(temperature=0.9, repetition_penalty=1.3, max_tokens=12, seed=request.seed)
            (direct,) = engine._llm.chat([{"role": "user", "content": "red"}], params, use_tqdm=False)
            assert text == engine._llm.get_tokenizer().decode(
                direct.outputs[0].token_ids, skip_special_tokens=True
            )

    def test_requests_are_pulled_as_room_frees_and_a_dropped_stream_leaves_nothing_behind(
        self, engine, model
    ):
        pulled = []
        requests = (pulled.append(request) or request for request in tiny.requests(60))
        stream = engine.stream(requests, tiny.task(model, window=8, max_tokens=40))
        held = [len(pulled) - finished for finished, _ in zip(range(1, 31), stream, strict=False)]
        stream.close()
        assert max(held) <= 8 and min(held) > 0
        assert not engine._llm.llm_engine.has_unfinished_requests()

    def test_adapters_equal_peft_on_one_loaded_base(self, engine, model, tmp_path):
        requests, started, seen = tiny.requests(4), engine._llm, set()
        for lora in tiny.adapter(model, tmp_path / "a"), tiny.adapter(model, tmp_path / "b", 1, r=8), None:
            library = tiny.Library(model, lora)
            expected = [library.text(request) for request in requests]
            assert texts(tiny.run(engine, tiny.task(model, lora=lora), requests)) == expected
            seen.add(tuple(expected))
        assert engine._llm is started and len(seen) == 3

    def test_an_adapter_that_vllm_would_load_in_part_is_refused(self, engine, model, tmp_path):
        deeper = tiny.adapter(tiny.text_model(tmp_path / "deeper", num_hidden_layers=3), tmp_path / "a")
        for lora, message in (
            (deeper, "left over"),
            (tiny.adapter(model, tmp_path / "b", use_dora=True), "plain"),
        ):
            with pytest.raises(SettingsError, match=message):
                tiny.run(engine, tiny.task(model, lora=lora), tiny.requests(1))

    def test_log_probabilities_equal_the_models_own(self, engine, model):
        library, requests = tiny.Library(model), tiny.requests(4)
        results = tiny.run(engine, tiny.task(model, logprobs=3, temperature=1.5), requests)
        for request, result in zip(requests, results, strict=True):
            library.assert_logprobs(request, result, 3)

    def test_a_reply_follows_its_json_schema(self, engine, model):
        task = tiny.task(
            model,
            json_schema=json.dumps(tiny.SCHEMA),
            max_tokens=300,
            options={"sampling": {"frequency_penalty": 2.0}},
        )
        for result in tiny.run(engine, task, tiny.requests(3)):
            assert json.loads(result.text)["a"] in ("red", "blue")

    @pytest.mark.parametrize(
        "settings",
        [
            {"choices": ["red", "blue"]},
            {"choices": list("abcdefghijklmnopqrstuvwxyz"), "temperature": 2.0},
            {"bot_task": "vanilla"},
            {"stop": ["e", "r"]},
            {"modality": "text2img", "bot_task": "think_recaption"},
        ],
    )
    def test_both_engines_agree(self, engine, model, settings):
        from pipelines.engines import transformers

        task, requests = tiny.task(model, **settings), tiny.requests(6, 8)
        expected = tiny.run(transformers.KIND.load(task), task, requests)
        for ours, theirs in zip(tiny.run(engine, task, requests), expected, strict=True):
            assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-3)
            assert replace(ours, probabilities=None) == replace(theirs, probabilities=None)

    def test_rich_inputs_arrive_intact_and_a_bad_row_fails_alone(self, engine, model):
        library = tiny.Library(model)
        ids = library.inputs(Request((0, 0), 0, "red"))["input_ids"][0]
        rich = [
            {},
            {"prompt_token_ids": ids.tolist()},
            {"prompt_embeds": library.model.get_input_embeddings()(ids).tolist()},
            {"prompt_token_ids": [9] * 600},
            {"mm_processor_kwargs": {"size": 1}},
        ]
        requests = [
            Request((at, 0), 0, "blue" if at else "red", rich_inputs=each) for at, each in enumerate(rich)
        ]
        task = tiny.task(model, options={"sampling": {"repetition_penalty": 1.0}})
        plain, by_ids, by_embeds, long, dropped = texts(tiny.run(engine, task, requests))
        assert plain == by_ids == by_embeds
        assert long.startswith("prompt too long") and dropped.startswith("bad mm_processor_kwargs")

    def test_usage_is_not_reported(self, engine):
        from vllm.usage.usage_lib import is_usage_stats_enabled

        assert not is_usage_stats_enabled()


@pytest.mark.parametrize("kind", ["qwen3_vl", "hunyuan_vl"])
def test_answers_about_none_one_and_several_images_equal_transformers(tmp_path, vllm_on_cpu, kind):
    folder, requests = tiny.vision_model(tmp_path, kind), tiny.picture_requests()
    library = tiny.Library(folder)
    task = tiny.task(folder, "img2text", options=vllm_on_cpu)
    typed = Request((99, 0), 0, library.reader.image_token, [tiny.picture(0)])
    engine = KIND.load(task)
    cores = [
        child
        for child in psutil.Process().children()
        if "EngineCore" in " ".join([child.name(), *child.cmdline()])
    ]
    try:
        *results, refused = tiny.run(engine, task, [*requests, typed])
    finally:
        engine.close()
    assert texts(results) == [library.text(request) for request in requests]
    assert library.reader.image_token in refused.error
    assert cores and not psutil.wait_procs(cores, timeout=30)[1]


def test_a_trainers_gpt_oss_style_checkpoint_thinks_answers_and_weighs_as_on_transformers(
    tmp_path, vllm_on_cpu
):
    from pipelines.engines import transformers

    plain = tiny.taught_harmony(tmp_path / "plain", "llama")
    folder = tiny.resaved(
        plain, tmp_path / "model", lambda weights: tiny.prefixed("module.")(tiny.with_value_head(weights))
    )
    options = vllm_on_cpu | {"unused_weights": ["v_head"]}
    engine, reference = (
        KIND.load(tiny.task(folder, options=options)),
        transformers.KIND.load(tiny.task(plain)),
    )
    requests = [Request((0, 0), 0, "red")]
    try:
        for settings, think, text in [
            ({}, "two circles", "Yes"),
            ({"stop": ["circles"]}, "two circles", "Yes"),
            ({"bot_task": "vanilla"}, None, "No"),
            ({"choices": ["Yes", "No"]}, None, "No"),
        ]:
            task = tiny.task(folder, max_tokens=40, **settings)
            (ours,), (theirs,) = tiny.run(engine, task, requests), tiny.run(reference, task, requests)
            assert (ours.think, ours.text, ours.reply) == (think, text, theirs.reply)
            assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-3)
    finally:
        engine.close()


def test_devices_become_tensor_parallel_ranks(chat_model):
    from vllm import EngineArgs

    from pipelines.engines.vllm.engine import engine_arguments

    arguments = EngineArgs(
        **engine_arguments(replace(tiny.task(chat_model, devices=[2, 3]), platform="cuda"))
    )
    assert (arguments.device_ids, arguments.tensor_parallel_size) == ([2, 3], 2)


@pytest.mark.parametrize("options", [{"no_such_option": 1}, {"sampling": {"no_such_option": 1}}])
def test_an_option_that_vllm_lacks_is_refused(chat_model, options):
    with pytest.raises(SettingsError, match="no_such_option"):
        KIND.load(tiny.task(chat_model, options=options))
