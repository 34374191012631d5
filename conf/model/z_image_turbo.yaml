description: Z-Image Turbo 6B. Photographic pictures and English or Chinese lettering in 8 steps.
serves: [text2img, img2img]
dit:
  model: Tongyi-MAI/Z-Image-Turbo
  engine: diffusers
  dtype: bfloat16
  steps: 8
  guidance: 0.0  # This pipeline guides at any value above 0, and Turbo is trained without guidance.
platforms:
  cpu: {dit: {dtype: float32}}
