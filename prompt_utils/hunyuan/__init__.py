"""HunyuanImage-3's spelling of the task presets: token sequences, stops, sizes and system prompts."""

from prompt_utils.hunyuan.buckets import Buckets
from prompt_utils.hunyuan.system_prompts import MissingSystemPrompt
from prompt_utils.hunyuan.template import FILES, Decoding, Template, Tokens
from prompt_utils.hunyuan.vocabulary import Vocabulary

__all__ = ["FILES", "Buckets", "Decoding", "MissingSystemPrompt", "Template", "Tokens", "Vocabulary"]
