description: FLUX.2 klein 4B. Draws and edits, with several reference images, in 4 steps.
serves: [text2img, img2img]
dit:
  model: black-forest-labs/FLUX.2-klein-4B
  engine: diffusers
  steps: 4
  guidance: 1.0
