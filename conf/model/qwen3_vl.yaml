description: Qwen3-VL 8B Instruct. Answers about text and images, or thinks and recaptions for any dit.model.
ar:
  model: Qwen/Qwen3-VL-8B-Instruct
  max_tokens: 1024
