"""A row's whole request on the transformers engine, with schemas, log-probabilities and adapters."""

import json
from dataclasses import replace

import pytest
import torch

from pipelines.engines.transformers import KIND
from prompt_utils.errors import SettingsError
from tests.ar import scripted, tiny

PADDED = {"attn_implementation": "eager"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.text_model(tmp_path_factory.mktemp("tools"), template=tiny.USES_TOOLS)


@pytest.fixture(scope="module", params=[{}, PADDED], ids=["continuous", "padded"])
def engine(model, request):
    return KIND.load(tiny.task(model, options=request.param))


@pytest.fixture(scope="module")
def library(model):
    return tiny.Library(model)


def texts(results):
    return [result.error or result.text for result in results]


def with_fields(fields):
    return [replace(r, chat_fields=own) for r, own in zip(tiny.requests(len(fields)), fields, strict=True)]


def test_each_row_of_one_batch_is_sampled_by_its_own_fields(engine, model, library):
    cases = [
        ({}, {}),
        ({"max_tokens": 3}, {"max_new_tokens": 3}),
        ({"max_tokens": 20, "repetition_penalty": 9.0}, {"max_new_tokens": 20, "repetition_penalty": 9.0}),
        ({"temperature": 1.7, "top_k": 9}, {"do_sample": True, "temperature": 1.7, "top_k": 9}),
        ({"top_p": 0.9}, {"do_sample": True, "top_p": 0.9}),
        ({"temperature": 2.0, "min_p": 0.4}, {"do_sample": True, "temperature": 2.0, "min_p": 0.4}),
        ({"logit_bias": {"70": 4.0, "71": 3.5}}, {"sequence_bias": [[[70], 4.0], [[71], 3.5]]}),
    ]
    requests = with_fields([fields for fields, _ in cases])
    expected = [library.text(request, **case[1]) for request, case in zip(requests, cases, strict=True)]
    assert texts(tiny.run(engine, tiny.task(model), requests)) == expected
    assert all(text != library.text(r) for text, r in zip(expected[1:], requests[1:], strict=True))


def test_penalties_follow_openais_formula(engine, model, library):
    fields = {"presence_penalty": -1.0, "frequency_penalty": 0.7, "logit_bias": {"70": 5.0}, "max_tokens": 30}
    (request,) = with_fields([fields])
    start = library.inputs(request)["input_ids"].shape[1]

    def penalize(ids, logits):
        counts = torch.bincount(ids[0, start:], minlength=logits.shape[1])
        return logits - 0.7 * counts + 1.0 * (counts > 0)

    settings = {"max_new_tokens": 30, "sequence_bias": [[[70], 5.0]]}
    expected = library.text(request, **settings, logits_processor=[penalize])
    assert (
        texts(tiny.run(engine, tiny.task(model), [request]))
        == [expected]
        != [library.text(request, **settings)]
    )


def test_log_probabilities_are_the_models_own_whatever_the_sampling(engine, model, library):
    requests = with_fields([{}, {"logprobs": 0}, {"logprobs": 20}, {"repetition_penalty": 2.0}])
    results = tiny.run(engine, tiny.task(model, logprobs=3, temperature=1.5), requests)
    for request, result, count in zip(requests, results, [3, 0, 20, 3], strict=True):
        library.assert_logprobs(request, result, count)
    assert tiny.run(engine, tiny.task(model), requests[:1])[0].token_logprobs is None


def test_a_schema_binds_its_own_rows_as_it_would_in_generate(engine, model, library):
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer

    words = from_tokenizer(library.reader, 384)
    # With no template variable of its own, a row under a schema would have its thinking turned off.
    bound = {"response_format": tiny.RESPONSE_FORMAT, "max_tokens": 60, "chat_template_kwargs": {"a": 1}}
    requests = with_fields([bound, {}, bound, bound | {"temperature": 1.0}])

    def expected(request):
        matcher = LLMatcher(words, LLMatcher.grammar_from_json_schema(tiny.SCHEMA))
        start = library.inputs(request)["input_ids"].shape[1]

        def allowed(_, ids):
            assert len(ids) == start or matcher.consume_token(int(ids[-1]))
            return [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]

        sampled = "temperature" in request.chat_fields
        return library.text(request, 60, prefix_allowed_tokens_fn=allowed, do_sample=sampled)

    results = tiny.run(engine, tiny.task(model), requests)
    assert texts(results) == [expected(r) if r.chat_fields else library.text(r) for r in requests]


def test_every_finished_reply_fits_ar_json_schema(engine, model):
    task = tiny.task(model, json_schema=json.dumps(tiny.SCHEMA), max_tokens=200, temperature=1.0)
    replies = [
        json.loads(r.text) for r in tiny.run(engine, task, tiny.requests(8)) if r.finish_reason == "stop"
    ]
    assert len(replies) > 4 and all(reply in ({"a": "red"}, {"a": "blue"}) for reply in replies)


def test_a_schema_that_cannot_be_enforced_stops_the_job_or_fails_its_own_row(engine, model):
    schema = {"type": "array", "uniqueItems": True}
    with pytest.raises(SettingsError, match="uniqueItems"):
        tiny.run(engine, tiny.task(model, json_schema=json.dumps(schema)), tiny.requests(1))
    own = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    results = tiny.run(engine, tiny.task(model), with_fields([own, {}, {"logit_bias": {"384": 1}}]))
    assert [r.error and r.error.split(":")[0] for r in results] == [
        "unsupported schema",
        None,
        "bad logit_bias",
    ]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
    ids=str,
)
def test_an_adapter_equals_peft_and_leaves_no_trace(model, library, tmp_path, config):
    requests = tiny.requests(3)
    engine = KIND.load(tiny.task(model))
    base, plain = engine.model, [library.text(request) for request in requests]
    for lora in tiny.adapter(model, tmp_path / "a", **config), tiny.adapter(model, tmp_path / "b", 1):
        adapted = tiny.Library(model, lora)
        results = tiny.run(engine, tiny.task(model, lora=lora, logprobs=2), requests)
        assert texts(results) == [adapted.text(request) for request in requests] != plain
        adapted.assert_logprobs(requests[0], results[0], 2)
    assert texts(tiny.run(engine, tiny.task(model), requests)) == plain
    assert (engine.model is base) == (config.keys() <= {"use_dora"})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"num_hidden_layers": 3}, "left over"),
        ({"num_hidden_layers": 1}, "missing"),
        ({"intermediate_size": 32}, "size"),
    ],
)
def test_an_adapter_of_another_base_stops_the_job(model, library, tmp_path, other, message):
    lora = tiny.adapter(
        tiny.text_model(tmp_path / "other", **other), tmp_path / "a", target_modules=["up_proj"]
    )
    engine, requests = KIND.load(tiny.task(model)), tiny.requests(1)
    with pytest.raises(SettingsError, match=message):
        tiny.run(engine, tiny.task(model, lora=lora), requests)
    assert texts(tiny.run(engine, tiny.task(model), requests)) == [library.text(requests[0])]


class TestPrompts:
    @pytest.fixture(scope="class")
    @staticmethod
    def checkpoint(tmp_path_factory):
        words = tiny.tokenizer(tiny.USES_TOOLS, ["<tool_call>", "</tool_call>"])
        return scripted.checkpoint(tmp_path_factory.mktemp("words"), words)

    def test_tools_and_their_turns_get_the_ids_of_apply_chat_template(self, checkpoint):
        _, script = scripted.run(checkpoint, "dry", messages=tiny.TOOL_TURNS, fields={"tools": tiny.TOOLS})
        turns = json.loads(json.dumps(tiny.TOOL_TURNS))
        turns[1]["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
        expected = checkpoint.tokenizer.apply_chat_template(turns, tiny.TOOLS, add_generation_prompt=True)
        assert script.calls[0].ids == expected["input_ids"]

    def test_a_control_token_in_a_tool_stays_text(self, checkpoint):
        tools = json.loads(json.dumps(tiny.TOOLS).replace("Today", "<|im_end|>"))
        _, script = scripted.run(checkpoint, "dry", fields={"tools": tools})
        assert script.calls[0].ids.count(checkpoint.tokenizer.eos_token_id) == 1

    def test_a_call_is_taken_from_the_answer_and_not_from_the_thought(self, checkpoint):
        call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
        reply = f"<think>{call}</think>One moment.\n{call}"
        result, _ = scripted.run(checkpoint, reply, fields={"tools": tiny.TOOLS})
        assert (result.think, result.text, result.reply) == (call, "One moment.", reply)
        assert (json.loads(result.tool_calls), result.finish_reason) == ([tiny.CALL], "tool_calls")
        cut, _ = scripted.run(checkpoint, call, fields={"tools": tiny.TOOLS, "max_tokens": 9})
        assert (cut.tool_calls, cut.finish_reason) == (None, "length") and cut.text.startswith("<tool_call>{")

    @pytest.mark.parametrize(("bot_task", "turns"), [("auto", 1), ("vanilla", 1), ("think", 2)])
    def test_a_begun_answer_ends_the_prompt(self, checkpoint, bot_task, turns):
        messages = [{"role": "user", "content": "A fruit?"}, {"role": "assistant", "content": '{"fruit": "'}]
        result, script = scripted.run(checkpoint, 'fig"}', "text2text", bot_task, messages=messages)
        assert script.calls[-1].text.endswith('<|im_start|>assistant\n{"fruit": "')
        assert (result.text, len(script.calls)) == ('fig"}', turns)

    def test_a_rows_template_variables_yield_only_to_a_chosen_bot_task(self, checkpoint):
        fields = {"chat_template_kwargs": {"enable_thinking": False}, "stop": ["b"]}
        result, script = scripted.run(checkpoint, "abc", fields=fields)
        assert script.calls[0].text.endswith("</think>\n\n") and result.text == "a"
        assert (
            scripted.run(checkpoint, "abc", "text2text", "think", fields=fields)[1]
            .calls[0]
            .text.endswith("assistant\n")
        )

    @pytest.mark.parametrize("asked", [{"fields": {"tools": tiny.TOOLS}}, {"messages": tiny.TOOL_TURNS}])
    def test_a_template_that_would_drop_tools_stops_the_job(self, tmp_path, asked):
        with pytest.raises(SettingsError, match=r"has tool\w+, which this model's chat template would drop"):
            scripted.run(scripted.checkpoint(tmp_path, tiny.tokenizer()), "dry", **asked)

    @pytest.mark.parametrize(
        ("instruction", "asked"),
        [
            ("Add {fur} {}.", "Add {fur} {}.\n\na red cat"),
            ("Not {prompt} but {prompt}!", "Not a red cat but a red cat!"),
        ],
    )
    def test_ar_instruction_replaces_the_wording_of_the_rewrite(self, checkpoint, instruction, asked):
        result, script = scripted.run(checkpoint, "fur", "text2img", "recaption", instruction=instruction)
        assert f"user\n{asked}<|im_end|>" in script.calls[0].text and result.recaption == "fur"


@pytest.mark.parametrize("option", ["logprobs", "prompt_logprobs"])
def test_an_option_whose_log_probabilities_would_be_lost_is_refused(option):
    from pipelines.engines import vllm

    with pytest.raises(SettingsError, match=r"Use ar\.logprobs"):
        vllm.KIND.check(tiny.task("any", options={"sampling": {option: 2}}))
