description: Sana Sprint 1.6B. The fastest preset, at 1024x1024 in 2 steps.
serves: [text2img, img2img]
dit:
  model: Efficient-Large-Model/Sana_Sprint_1.6B_1024px_diffusers
  engine: diffusers
  dtype: bfloat16
  steps: 2
  guidance: 4.5
platforms:
  cpu: {dit: {dtype: float32}}
