# @package _global_
# Redraw or edit each row's images.
modality: img2img
