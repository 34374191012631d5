description: The bundled model, which draws coloured shapes, with SmolLM2 or SmolVLM for text.
notice: >-
  The demo model draws only coloured shapes, as in "two red stars on the left": one to three circles, squares,
  triangles, stars or crosses, in red, orange, yellow, green, blue, purple, pink or white, at the left, right,
  top, bottom or centre. It ignores every other word.
ar:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_tokens: 64
dit:
  model: ${package:pipelines/demo/model}
  engine: diffusers
  dtype: float32  # As it was trained and measured.
  steps: 10
  guidance: 2.0
modalities:
  img2img:
    ar: &vision
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      # One tile for each image instead of 17, which would take a CPU a minute.
      options: {mm_processor_kwargs: {do_image_splitting: false}}
    dit:
      strength: 0.7
      size: 64x64 # A larger input is scaled to the one size that the model knows.
  img2text:
    ar: *vision
