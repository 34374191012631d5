description: Stable Diffusion XL 1.0, the usual baseline. Reads the first 77 tokens of a prompt.
serves: [text2img, img2img]
dit:
  model: stabilityai/stable-diffusion-xl-base-1.0
  engine: diffusers
  dtype: float16
  steps: 50
  guidance: 5.0
platforms:
  cpu: {dit: {dtype: float32}}
