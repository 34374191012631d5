description: Qwen-Image 20B. Strong at lettering and long prompts, in 50 steps.
serves: [text2img, img2img]
dit:
  model: Qwen/Qwen-Image
  engine: diffusers
  steps: 50
  guidance: 4.0
modalities:
  text2img: {dit: {size: 1328x1328}}
