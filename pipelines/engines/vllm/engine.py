"""Feed vLLM one request at a time as room frees, so that its batch never drains."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

# vLLM reports usage to its makers unless told not to. A forked engine would inherit the job's threads.
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError

from pipelines.contract import Request, Result
from pipelines.engines.chat.adapter import Adapter
from pipelines.engines.chat.calls import Call, Completion, TokenScores
from pipelines.engines.chat.checkpoint import Checkpoint, room_for_reply
from pipelines.engines.chat.session import Session
from pipelines.engines.devices import weights_must_fit
from pipelines.engines.vllm.weights import check_adapter, check_weights
from pipelines.settings import Task
from prompt_utils.errors import RowError, SettingsError

# The fields of a checkpoint's generation_config.json that vLLM applies.
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_LORA_RANKS = (64, 128, 256, 320, 512)  # Those that vLLM can reserve. The first serves most adapters.
_HUNYUAN_OCR = f"{__package__}.hunyuan_ocr:TransformersMultiModalForCausalLM"
_MAKE_ROOM = (
    "Spread it over more cards with ar.devices, set ar.quantization=fp8, "
    "raise +ar.options.gpu_memory_utilization, or choose a smaller checkpoint."
)


class VllmEngine:
    def __init__(self, task: Task) -> None:
        self._checkpoint = Checkpoint(task)
        _sampling(Session(self._checkpoint, task), task)  # Refuse bad settings before the slow start.
        self._loras: dict[Adapter, Any] = {}
        self._lora(task)
        self._start(task)

    def _start(self, task: Task) -> None:
        assert task.ar is not None
        needed = _needed_arguments(self._checkpoint) | check_weights(self._checkpoint, task.ar)
        self._lora_rank = _lora_rank(self._loras) if self._loras or task.may_get_lora else 0
        if self._lora_rank:
            needed |= {"enable_lora": True, "max_lora_rank": self._lora_rank}
        with weights_must_fit(f"ar.model={task.ar.model}", _MAKE_ROOM):
            try:
                self._llm = LLM(**needed | engine_arguments(task))
            except (TypeError, ValueError) as error:
                raise SettingsError(f"vLLM refuses these settings: {' '.join(str(error).split())}") from error
            except RuntimeError as error:
                if "initialization failed" not in str(error):
                    raise
                # Its engine is another process, which logs the reason and does not hand it over.
                raise SettingsError(
                    f"vLLM could not start ar.model={task.ar.model}, and logged the reason above. "
                    f"If that is a lack of memory: {_MAKE_ROOM}"
                ) from None

    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        session = Session(self._checkpoint, task)
        if (lora := self._lora(task)) and _lora_rank(self._loras) > self._lora_rank:
            self.close()  # vLLM reserves room for adapters when it starts.
            self._start(task)
        decoder = _Decoder(self._llm, _sampling(session, task), task, lora)
        try:
            yield from session.stream(requests, decoder)
        finally:
            decoder.abandon()

    def close(self) -> None:
        if llm := self.__dict__.pop("_llm", None):
            llm.llm_engine.engine_core.shutdown()

    def _lora(self, task: Task) -> Any:
        assert task.ar is not None
        if not task.ar.lora:
            return None
        adapter = Adapter.find(task.ar.lora)
        if adapter not in self._loras:
            check_adapter(self._checkpoint, task.ar, adapter)
            number = len(self._loras) + 1
            self._loras[adapter] = LoRARequest(f"adapter-{number}", number, str(adapter.folder))
        return self._loras[adapter]


def _lora_rank(adapters: Iterable[Adapter]) -> int:
    needed = max((adapter.config.r for adapter in adapters), default=0)
    return next((rank for rank in _LORA_RANKS if rank >= needed), needed)


def _needed_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.config.model_type == "hunyuan_vl":
        return {"model_class_overrides": {"HunYuanVLForConditionalGeneration": _HUNYUAN_OCR}}
    if checkpoint.tekken_file and not checkpoint.is_in_mistral_format:
        # vLLM would take Mistral's own files, and expect a prompt whose images are already expanded.
        return {"tokenizer_mode": "hf", "config_format": "hf", "load_format": "hf"}
    return {}


def engine_arguments(task: Task) -> dict[str, Any]:
    ar = task.ar
    assert ar is not None
    options = {
        name: value for name, value in ar.options.items() if name not in ("sampling", "unused_weights")
    }
    arguments: dict[str, Any] = {
        "model": ar.model,
        "revision": ar.revision,
        "tokenizer_revision": ar.revision,
        "dtype": ar.dtype,
        "quantization": ar.quantization,
        "max_num_seqs": ar.batch_size,
        "trust_remote_code": task.trust_remote_code,
        "max_model_len": -1,  # The longest context that fits in memory.
        # Left alone, vLLM takes nearly all of a card, and the image model would find no room.
        "gpu_memory_utilization": 0.4 if task.shares_devices and task.platform != "cpu" else None,
    }
    if ar.devices and task.platform != "cpu":
        arguments["device_ids"] = list(ar.devices)
        arguments["tensor_parallel_size"] = len(ar.devices) // options.get("pipeline_parallel_size", 1)
    return {name: value for name, value in arguments.items() if value is not None} | options


def _sampling(session: Session, task: Task) -> dict[str, Any]:
    assert task.ar is not None
    defaults = {name: getattr(session.generation, name, None) for name in _SAMPLING}
    sampling = {name: value for name, value in defaults.items() if value is not None}
    sampling |= task.ar.options.get("sampling", {})
    try:
        SamplingParams(**sampling)
    except Exception as error:  # vLLM's validation errors have no common base across its versions.
        raise SettingsError(f"vLLM refuses these sampling settings: {error}") from error
    return sampling


class _Decoder:
    def __init__(self, llm: Any, sampling: dict[str, Any], task: Task, lora: Any) -> None:
        self._llm = llm
        self._lora = lora
        self._engine = llm.llm_engine
        self._model = self._engine.model_config
        self._sampling = sampling
        self._window = task.window
        self._capacity = max(task.window, self._engine.vllm_config.scheduler_config.max_num_seqs)
        self._calls: dict[str, Call] = {}

    @property
    def room(self) -> int:
        return min(self._window, self._capacity - len(self._calls))

    def add(self, call: Call) -> None:
        length = len(call.ids if call.embeds is None else call.embeds)
        max_tokens = room_for_reply(length, self._model.max_model_len, call.max_tokens)
        prompt = self._prompt(call)
        request_id = str(self._llm.request_counter.counter)  # Outputs carry this, not the id that it returns.
        try:
            self._llm.enqueue([prompt], self._params(call, max_tokens), self._lora, use_tqdm=False)
        except EngineDeadError:
            raise
        except Exception as error:  # Each model's processor has its own ways to reject an input.
            raise RowError(f"vLLM refuses the row: {error}") from error
        self._calls[request_id] = call

    def step(self) -> list[Completion]:
        return [self._complete(output) for output in self._engine.step() if output.finished]

    def abandon(self) -> None:
        if self._calls:
            self._engine.abort_request(list(self._calls))

    def _prompt(self, call: Call) -> dict[str, Any]:
        if call.embeds is not None:
            if not self._model.enable_prompt_embeds:
                raise RowError("prompt_embeds are switched off: set +ar.options.enable_prompt_embeds=true")
            return {"prompt_embeds": call.embeds.to(self._model.dtype)}
        prompt: dict[str, Any] = {"prompt_token_ids": call.ids}
        if call.images:
            prompt["multi_modal_data"] = {"image": list(call.images)}
        if call.processor_kwargs:
            prompt["mm_processor_kwargs"] = dict(call.processor_kwargs)
        return prompt

    def _params(self, call: Call, max_tokens: int) -> Any:
        if call.logprob_token_ids:
            return SamplingParams(
                temperature=0, max_tokens=1, detokenize=False, logprob_token_ids=list(call.logprob_token_ids)
            )
        ours = {
            **call.sampling,
            "seed": call.seed,
            "logprobs": call.top_logprobs,
            "max_tokens": max_tokens,
            "stop_token_ids": sorted(call.stop_ids),
            "stop": list(call.stop),
            "detokenize": bool(call.stop),  # Otherwise the reply is decoded once, when it is whole.
            "structured_outputs": StructuredOutputsParams(json=call.json_schema)
            if call.json_schema
            else None,
        }
        if biases := call.sampling.get("logit_bias"):
            ours["logit_bias"] = {int(token): bias for token, bias in biases.items()}
        return SamplingParams(**self._sampling | ours)

    def _complete(self, output: Any) -> Completion:
        call = self._calls.pop(output.request_id)
        (reply,) = output.outputs
        if reply.finish_reason not in ("stop", "length", "repetition"):
            return Completion(call, error=f"vLLM gave up on the row: {reply.finish_reason}")
        logprobs = [reply.logprobs[0][token].logprob for token in call.logprob_token_ids]
        prompt_tokens = len(output.prompt_token_ids if call.embeds is None else call.embeds)
        ids, cut = list(reply.token_ids), reply.finish_reason != "stop"
        return Completion(call, ids, cut, prompt_tokens, logprobs, _scores(reply, call.top_logprobs))


def _scores(reply: Any, count: int | None) -> list[TokenScores]:
    if count is None:
        return []
    scores = []
    for token, found in zip(reply.token_ids, reply.logprobs, strict=True):
        likeliest = sorted(
            ((rival, each.logprob) for rival, each in found.items()), key=lambda pair: -pair[1]
        )
        scores.append(TokenScores(found[token].logprob, likeliest[:count]))
    return scores
