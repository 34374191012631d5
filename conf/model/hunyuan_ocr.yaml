description: HunyuanOCR, a 1B model that reads the text in images.
serves: [img2text]
ar:
  model: tencent/HunyuanOCR
  max_tokens: 16384
  temperature: 0
  options:
    sampling:
      repetition_penalty: 1.08  # As in Tencent's clients.
