description: Qwen-Image-Edit 2511, 20B. Edits or combines images by instruction, in 40 steps. Needs the vision extra.
serves: [img2img]
dit:
  model: Qwen/Qwen-Image-Edit-2511
  engine: diffusers
  steps: 40
  guidance: 4.0
