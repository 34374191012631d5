"""A reply being written, and the choice of its next token."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from pipelines.engines.chat.calls import Call, Completion, TokenScores
from pipelines.engines.halving import too_big
from pipelines.engines.sampling import Sampler, draw, says_stop, seeded
from pipelines.engines.transformers.grammar import Grammars
from pipelines.engines.transformers.rules import build_rules, own_rules
from prompt_utils.errors import SettingsError

# Applied after top-k, top-p and min-p, in this order, unless they have their neutral value.
_WARPERS = (
    ("typical_p", 1, "TypicalLogitsWarper"),
    ("epsilon_cutoff", 0, "EpsilonLogitsWarper"),
    ("eta_cutoff", 0, "EtaLogitsWarper"),
)
# Ways of decoding that keep more than one reply per row, with the values that turn them off.
_UNSUPPORTED = {"num_beams": 1, "guidance_scale": 1, "penalty_alpha": 0, "top_h": None, "dola_layers": None}
# What `generate` takes where neither the checkpoint nor its caller sets a value.
_DEFAULTS = {"top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
TOO_BIG = too_big("Shorten it, or lower ar.max_tokens.")
NOT_FINITE = "the model's scores are not finite: try ar.dtype=bfloat16 or float32"


@dataclass(eq=False, slots=True)
class Row:
    call: Call
    ids: list[int]  # What the decoder has read and written so far.
    start: int  # Where the reply starts in `ids`.
    budget: int  # The most tokens that the reply may have.
    prompt_tokens: int
    generator: torch.Generator
    rules: Sequence[Any]  # Logits processors: the checkpoint's, then the row's own.
    sampler: Sampler
    penalty: float  # For repetition.
    matcher: Any = None  # Its place in its JSON schema's grammar.
    scores: list[TokenScores] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)  # Kept only under a repetition penalty.
    completion: Completion | None = None


class TokenSampler:
    """Chooses tokens as `generate` would for each row alone, under a `GenerationConfig`."""

    def __init__(self, model: Any, generation: Any, extra: Mapping[str, Any], grammars: Grammars) -> None:
        self._model = model
        self._device = model.device
        self._grammars = grammars
        self._config = config = _complete(generation, extra)
        self._sampler = Sampler(config.temperature, config.top_k, config.top_p, config.min_p or 0.0)
        self._warpers = [
            getattr(transformers, warper)(value)
            for name, neutral, warper in _WARPERS
            if (value := getattr(config, name)) not in (None, neutral)
        ]

    def start(self, call: Call, prompt: list[int], budget: int, ids: list[int] | None = None) -> Row:
        """`ids` is what the decoder reads first, where that is not the prompt. May raise RowError."""
        ids, own = list(prompt if ids is None else ids), call.sampling
        rules = build_rules(self._model, self._config, prompt, len(ids), budget, call.stop_ids)
        rules += own_rules(self._model, own, len(ids))
        sampler = replace(self._sampler, **{name: own[name] for name in own.keys() & Sampler.__slots__})
        penalty = own.get("repetition_penalty", self._config.repetition_penalty)
        row = Row(
            call, ids, len(ids), budget, len(prompt), seeded(call.seed, self._device), rules, sampler, penalty
        )
        row.seen = set(ids) if penalty != 1 else set()
        row.matcher = self._grammars.matcher(call.json_schema) if call.json_schema else None
        return row

    def advance(self, rows: Sequence[Row], logits: torch.Tensor, decode: Any) -> None:
        """Give each row its next token, and its `completion` if that was the last. Overwrites `logits`."""
        logits = logits.to(self._device, torch.float32).contiguous()
        peaks = logits.amax(-1).tolist()
        weighed = {
            row: (int(logits[at].argmax()), logits[at].log_softmax(-1)[list(wanted)].tolist())
            for at, row in enumerate(rows)
            if (wanted := row.call.logprob_token_ids)
        }
        self._grammars.mask([row.matcher for row in rows], logits)
        is_scored = any(row.call.top_logprobs is not None for row in rows)
        logprobs = logits.log_softmax(-1) if is_scored else None
        picked = self._pick(rows, logits)
        if logprobs is not None:
            _keep_scores(rows, logprobs, picked)
        for row, token, peak in zip(rows, picked.tolist(), peaks, strict=True):
            token, weights = weighed.get(row, (token, []))
            if not math.isfinite(peak):
                row.completion = Completion(row.call, error=NOT_FINITE)
            elif row.matcher and not row.matcher.consume_token(token):
                reason = row.matcher.get_error().partition("\n")[0]
                row.completion = Completion(row.call, error=f"the reply cannot follow its schema: {reason}")
            else:
                _append(row, token, weights, decode)

    def _pick(self, rows: Sequence[Row], logits: torch.Tensor) -> torch.Tensor:
        for penalty in {row.penalty for row in rows} - {1}:
            width = logits.shape[1]
            places = [
                at * width + token
                for at, row in enumerate(rows)
                if row.penalty == penalty
                for token in row.seen
            ]
            index = torch.tensor(places, dtype=torch.long, device=self._device)
            flat = logits.view(-1)
            said = flat[index]
            flat[index] = torch.where(said < 0, said * penalty, said / penalty)
        groups: dict[Sampler, list[int]] = {}
        for at, row in enumerate(rows):
            groups.setdefault(row.sampler, []).append(at)
            if row.rules:
                history = torch.tensor([row.ids], dtype=torch.long, device=self._device)
                for rule in row.rules:
                    logits[at] = rule(history, logits[at : at + 1])[0]
        if len(groups) == 1:
            return self._draw(rows, logits)
        picked = torch.empty(len(rows), dtype=torch.long, device=self._device)
        for places in groups.values():
            picked[places] = self._draw([rows[at] for at in places], logits[places])
        return picked

    def _draw(self, rows: Sequence[Row], logits: torch.Tensor) -> torch.Tensor:
        """For rows that share a sampler."""
        if rows[0].sampler.temperature == 0:
            return logits.argmax(-1)
        logits = rows[0].sampler.narrow(logits)
        for warp in self._warpers:
            logits = warp(None, logits)
        return draw(logits, [row.generator for row in rows])


def _keep_scores(rows: Sequence[Row], logprobs: torch.Tensor, picked: torch.Tensor) -> None:
    chosen = logprobs.gather(1, picked[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(max(row.call.top_logprobs or 0 for row in rows)))
    for at, row in enumerate(rows):
        if (count := row.call.top_logprobs) is not None:
            row.scores.append(TokenScores(chosen[at], list(zip(ids[at], values[at], strict=True))[:count]))


def _append(row: Row, token: int, weights: Sequence[float], decode: Any) -> None:
    row.ids.append(token)
    if row.penalty != 1:
        row.seen.add(token)
    stopped = token in row.call.stop_ids or says_stop(row.ids, row.start, row.call.stop, decode)
    if stopped or len(row.ids) - row.start >= row.budget:
        row.completion = Completion(
            row.call, row.ids[row.start :], not stopped, row.prompt_tokens, weights, row.scores
        )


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
