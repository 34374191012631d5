"""All of a chat model's checkpoint but its weights."""

import copy
from json import JSONDecodeError
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from pipelines.settings import ArSettings, Task
from prompt_utils.chat import ChatFormat
from prompt_utils.errors import RowError, SettingsError

DEFAULT_MAX_TOKENS = 512


class Checkpoint:
    def __init__(self, task: Task) -> None:
        assert task.ar is not None
        self.name = task.ar.model
        self.source = {"revision": task.ar.revision, "trust_remote_code": task.trust_remote_code}
        try:
            self.config = AutoConfig.from_pretrained(self.name, **self.source)
            self.sees = self.config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or (
                "AutoModelForImageTextToText" in getattr(self.config, "auto_map", {})
            )
            self.chat = self._load_chat_format()
        except (OSError, ValueError, ImportError) as error:
            raise explain_load_error(self.name, error) from error
        if task.preset.takes_images and not self.sees:
            raise SettingsError(
                f"ar.model={self.name} reads text only, and {task.preset.modality} shows it images. "
                "Choose a vision-language model, as model=qwen3_vl does."
            )
        self.tokenizer = self.chat.tokenizer
        self.text_config = self.config.get_text_config(decoder=True)
        self.generation = GenerationConfig.from_model_config(self.config)
        try:
            self.generation = GenerationConfig.from_pretrained(self.name, revision=task.ar.revision)
        except OSError as error:
            # The file is optional, but going on without a damaged one would change the sampling.
            if isinstance(error.__context__, JSONDecodeError | UnicodeDecodeError):
                raise explain_load_error(self.name, error) from error
        ends = self.generation.eos_token_id
        ends = [*ends] if isinstance(ends, list) else [ends]
        self.stop_ids = frozenset(end for end in [*ends, self.tokenizer.eos_token_id] if end is not None)
        tags = "".join(self.chat.think_tags)
        self._unprinted = {
            token_id
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in tags
        }

    def _load_chat_format(self) -> ChatFormat:
        if not self.sees:
            return ChatFormat(AutoTokenizer.from_pretrained(self.name, **self.source))
        from transformers import AutoProcessor  # Slow to import, and text models do without it.

        processor = AutoProcessor.from_pretrained(self.name, **self.source)
        if not hasattr(processor, "image_processor"):
            raise ValueError("it has no image processor")
        return ChatFormat(processor.tokenizer, processor)

    @property
    def context(self) -> int | None:
        """The most tokens that a prompt and its reply may have together, if the model has a limit."""
        limit = getattr(self.text_config, "max_position_embeddings", None)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") in ("yarn", "linear"):
            trained = rope.get("original_max_position_embeddings") or limit
            return max(limit, int(trained * (rope.get("factor") or 1)))
        return limit if limit and limit > 0 else None

    def generation_for(self, ar: ArSettings) -> Any:
        """The checkpoint's `GenerationConfig` under the user's settings. Temperature 0 means greedy."""
        config = copy.deepcopy(self.generation)
        asked = {"temperature": ar.temperature, "top_p": ar.top_p, "top_k": ar.top_k}
        asked = {name: value for name, value in asked.items() if value is not None}
        for name, value in asked.items():
            setattr(config, name, value)
        if not (config.do_sample or asked):
            config.temperature = 0.0
        elif config.temperature is None:
            config.temperature = 1.0
        config.max_new_tokens = ar.max_tokens or config.max_new_tokens or DEFAULT_MAX_TOKENS
        return config

    def decode(self, ids: list[int]) -> str:
        """Without special tokens, except those that enclose a thought."""
        text: str = self.tokenizer.decode([token for token in ids if token not in self._unprinted])
        return text


def room_for_reply(prompt_tokens: int, context: int | None, wanted: int) -> int:
    if prompt_tokens == 0:
        raise RowError("empty prompt: this model needs at least one token to continue")
    if context is not None and prompt_tokens >= context:
        raise RowError(
            f"prompt too long: it has {prompt_tokens} tokens, and the model's context is {context}"
        )
    return wanted if context is None else min(wanted, context - prompt_tokens)


def explain_load_error(name: str | None, error: Exception) -> SettingsError:
    reason = " ".join(str(error).split())
    if "torchvision" in reason.lower():
        return SettingsError(
            f"ar.model={name} needs torchvision, which is not installed. "
            "In genbatch's checkout, run: pip install '.[vision]'"
        )
    if "trust_remote_code" in reason:
        return SettingsError(
            f"ar.model={name} runs code of its own. If you trust it, set trust_remote_code=true."
        )
    return SettingsError(f"ar.model={name} cannot be loaded as a text model: {reason}")
