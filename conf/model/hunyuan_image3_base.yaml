defaults: [hunyuan_image3, _self_]
description: HunyuanImage-3.0 before instruction tuning, 80B. Draws the prompt as it is, on 4 GPUs.
serves: [text2img]
bot_tasks: { text2img: auto }
ar: { model: tencent/HunyuanImage-3.0 }
dit: { model: tencent/HunyuanImage-3.0 }
