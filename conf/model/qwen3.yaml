description: Qwen3 8B, a text model that thinks unless bot_task=vanilla.
serves: [text2text, text2img]
ar:
  model: Qwen/Qwen3-8B
  max_tokens: 4096
