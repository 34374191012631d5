"""A reply being written, and the choice of its next token."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from pipelines.engines.chat.calls import Call, Completion
from pipelines.engines.sampling import Sampler, draw, seeded
from pipelines.engines.transformers.rules import build_rules
from prompt_utils.errors import SettingsError

# Applied after top-k and top-p, in this order, unless they have their neutral value.
_WARPERS = (
    ("min_p", 0, "MinPLogitsWarper"),
    ("typical_p", 1, "TypicalLogitsWarper"),
    ("epsilon_cutoff", 0, "EpsilonLogitsWarper"),
    ("eta_cutoff", 0, "EtaLogitsWarper"),
)
# Ways of decoding that keep more than one reply per row, with the values that turn them off.
_UNSUPPORTED = {"num_beams": 1, "guidance_scale": 1, "penalty_alpha": 0, "top_h": None, "dola_layers": None}
# What `generate` takes where neither the checkpoint nor its caller sets a value.
_DEFAULTS = {"top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
TOO_BIG = "out of memory: the row does not fit alone. Shorten it, or lower ar.max_tokens."
NOT_FINITE = "the model's scores are not finite: try ar.dtype=bfloat16 or float32"


@dataclass(eq=False, slots=True)
class Row:
    call: Call
    ids: list[int]  # What the decoder has read and written so far.
    start: int  # Where the reply starts in `ids`.
    budget: int  # The most tokens that the reply may have.
    prompt_tokens: int
    generator: torch.Generator
    rules: Sequence[Any]  # The checkpoint's logits processors.
    seen: set[int] = field(default_factory=set)  # Kept only under a repetition penalty.
    completion: Completion | None = None


class Picker:
    """Chooses tokens as `generate` would for each row alone, under a `GenerationConfig`."""

    def __init__(self, model: Any, generation: Any, extra: Mapping[str, Any]) -> None:
        self._model = model
        self._device = model.device
        self._config = config = _complete(generation, extra)
        self._sampler = Sampler(config.temperature, config.top_k, config.top_p)
        self._warpers = [
            getattr(transformers, warper)(value)
            for name, neutral, warper in _WARPERS
            if (value := getattr(config, name)) not in (None, neutral)
        ]
        self._penalty = config.repetition_penalty

    def start(self, call: Call, prompt: list[int], budget: int, ids: list[int] | None = None) -> Row:
        """`ids` is what the decoder reads first, where that is not the prompt."""
        ids = list(prompt if ids is None else ids)
        rules = build_rules(self._model, self._config, prompt, len(ids), budget, call.stop_ids)
        seen = set(ids) if self._penalty != 1 else set()
        return Row(call, ids, len(ids), budget, len(prompt), seeded(call.seed, self._device), rules, seen)

    def advance(self, rows: Sequence[Row], logits: torch.Tensor, decode: Any) -> None:
        """Give each row its next token, and its `completion` if that was the last. Overwrites `logits`."""
        logits = logits.to(self._device, torch.float32).contiguous()
        peaks = logits.amax(-1).tolist()
        weighed = {
            row: (int(logits[at].argmax()), logits[at].log_softmax(-1)[list(wanted)].tolist())
            for at, row in enumerate(rows)
            if (wanted := row.call.logprob_token_ids)
        }
        for row, picked, peak in zip(rows, self._pick(rows, logits).tolist(), peaks, strict=True):
            token, logprobs = weighed.get(row, (picked, []))
            if not math.isfinite(peak):
                row.completion = Completion(row.call, error=NOT_FINITE)
                continue
            row.ids.append(token)
            if self._penalty != 1:
                row.seen.add(token)
            stopped = token in row.call.stop_ids or _says_stop(row, decode)
            if stopped or len(row.ids) - row.start >= row.budget:
                reply = row.ids[row.start :]
                row.completion = Completion(row.call, reply, not stopped, row.prompt_tokens, logprobs)

    def _pick(self, rows: Sequence[Row], logits: torch.Tensor) -> torch.Tensor:
        if self._penalty != 1:
            width = logits.shape[1]
            places = [at * width + token for at, row in enumerate(rows) for token in row.seen]
            index = torch.tensor(places, dtype=torch.long, device=self._device)
            flat = logits.view(-1)
            said = flat[index]
            flat[index] = torch.where(said < 0, said * self._penalty, said / self._penalty)
        for at, row in enumerate(rows):
            if row.rules:
                history = torch.tensor([row.ids], dtype=torch.long, device=self._device)
                for rule in row.rules:
                    logits[at] = rule(history, logits[at : at + 1])[0]
        if self._sampler.temperature == 0:
            return logits.argmax(-1)
        logits = self._sampler.narrow(logits)
        for warp in self._warpers:
            logits = warp(None, logits)
        return draw(logits, [row.generator for row in rows])


def _says_stop(row: Row, decode: Any) -> bool:
    if not row.call.stop:
        return False
    # A token is at least a byte. The spare ones absorb a tokenizer's habit of dropping a leading space.
    reach = max(len(stop.encode()) for stop in row.call.stop) + 2
    tail = decode(row.ids[max(row.start, len(row.ids) - reach) :])
    return any(stop in tail for stop in row.call.stop)


def _complete(generation: Any, extra: Mapping[str, Any]) -> Any:
    """A copy under `ar.options.sampling`, with transformers' defaults for whatever is still unset."""
    config = copy.deepcopy(generation)
    for name, value in extra.items():
        if not hasattr(transformers.GenerationConfig(), name):
            raise SettingsError(
                f"ar.options.sampling.{name} is not a field of transformers' GenerationConfig."
            )
        setattr(config, name, value)
    for name, value in _DEFAULTS.items():
        if getattr(config, name, None) is None:
            setattr(config, name, value)
    for name, off in _UNSUPPORTED.items():
        if (value := getattr(config, name, None)) not in (None, off):
            raise SettingsError(
                f"This model decodes with {name}={value}, which the transformers engine does not do. "
                f"Set +ar.options.sampling.{name}={'null' if off is None else off} to decode without it."
            )
    return config
