"""All of a chat model's checkpoint but its weights."""

import copy
from json import JSONDecodeError
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from pipelines.engines.chat import tekken
from pipelines.settings import ArSettings, Task
from prompt_utils.chat import ChatFormat
from prompt_utils.errors import RowError, SettingsError

DEFAULT_MAX_TOKENS = 512
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class Checkpoint:
    def __init__(self, task: Task) -> None:
        assert task.ar is not None
        self.name = task.ar.model
        self.source = {"revision": task.ar.revision, "trust_remote_code": task.trust_remote_code}
        try:
            self.config = AutoConfig.from_pretrained(self.name, **self.source)
            self.sees = type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or (
                "AutoModelForImageTextToText" in getattr(self.config, "auto_map", {})
            )
            self.tekken_file = self.file("tekken.json") if tekken.may_have_tekken(self.config) else None
            # Such a checkpoint has none of transformers' files for its tokenizer, template and processor.
            self.is_in_mistral_format = bool(self.tekken_file) and not self.file("tokenizer_config.json")
            self.chat = self._load_chat_format()
        except (OSError, ValueError, ImportError) as error:
            raise explain_load_error(self.name, error) from error
        if task.preset.takes_images and self.chat.processor is None:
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
        self.placeholder_ids = {
            token for name in _PLACEHOLDERS if (token := getattr(self.config, name, None)) is not None
        }
        self._spellings: dict[int, str] = {}
        tags = "".join(self.chat.markup.spellings)
        self._unprinted = {
            token_id
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in tags
        }

    def _load_chat_format(self) -> ChatFormat:
        source = self.source | (tekken.ORDINARY_TOKENIZER if self.tekken_file else {})
        if not self.sees or self.is_in_mistral_format:
            tokenizer = AutoTokenizer.from_pretrained(self.name, **source)
            if self.tekken_file and self.is_in_mistral_format and not tokenizer.chat_template:
                tokenizer.chat_template = tekken.write_template(self.tekken_file, tokenizer)
            return ChatFormat(tokenizer)
        from transformers import AutoProcessor  # Slow to import, and text models do without it.

        processor = AutoProcessor.from_pretrained(self.name, **source)
        if not hasattr(processor, "image_processor"):
            raise ValueError("it has no image processor")
        return ChatFormat(processor.tokenizer, processor)

    def file(self, name: str) -> str | None:
        """The local path of one of its files, which is fetched if need be. None if it has no such file."""
        try:
            path: str | None = cached_file(self.name, name, revision=self.source["revision"])
        except OSError:
            return None
        return path

    @property
    def quantization(self) -> dict[str, Any] | None:
        """The config that it was quantized with."""
        found = (getattr(config, "quantization_config", None) for config in (self.config, self.text_config))
        return next(filter(None, found), None)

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

    def decode(self, ids: list[int], keep_special: bool = False) -> str:
        """Special tokens that set a thought apart from the answer are always kept."""
        text: str = self.tokenizer.decode(
            [token for token in ids if keep_special or token not in self._unprinted]
        )
        return text

    def spell(self, token: int) -> str:
        """A token's text inside a reply. Alone, SentencePiece would drop its leading space."""
        if token not in self._spellings:
            before = self.tokenizer.encode("a", add_special_tokens=False)
            whole = self.tokenizer.decode([*before, token])
            self._spellings[token] = whole.removeprefix(self.tokenizer.decode(before))
        return self._spellings[token]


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
