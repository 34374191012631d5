# @package _global_
# Draw each prompt.
modality: text2img
