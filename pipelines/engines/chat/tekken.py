"""Mistral's checkpoints that hold `tekken.json`, its own tokenizer format."""

import re
from importlib.util import find_spec
from typing import Any

# Where mistral-common is installed, as it is with vLLM, transformers gives these checkpoints a tokenizer
# that has no chat template and spells out all control tokens. In every release this argument asks for the
# ordinary one. It also mends the pattern in older `tokenizer.json` files, which splits text unlike Tekken.
ORDINARY_TOKENIZER = {"fix_mistral_regex": True}


def may_have_tekken(config: Any) -> bool:
    return bool(re.search("[sx]tral", config.model_type))


def write_template(tekken_file: str, tokenizer: Any) -> str:
    """The chat template for a checkpoint that leaves its conversation format to mistral-common."""
    if "[INST]" not in tokenizer.get_added_vocab():
        raise ValueError("this release of transformers misreads tekken.json. Upgrade it to 5.19 or later.")
    if find_spec("mistral_common") is None:
        raise ValueError("its chat format is in tekken.json alone. Run: pip install mistral-common")
    from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

    template: str = convert_tokenizer_to_chat_template(tekken_file, use_special_token_variables=False)
    return template
