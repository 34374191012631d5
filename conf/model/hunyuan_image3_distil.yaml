defaults: [hunyuan_image3, _self_]
description: HunyuanImage-3.0-Instruct-Distil, 80B. The same tasks as hunyuan_image3, drawn in 8 steps.
ar: { model: tencent/HunyuanImage-3.0-Instruct-Distil }
dit: { model: tencent/HunyuanImage-3.0-Instruct-Distil }
