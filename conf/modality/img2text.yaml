# @package _global_
# Answer about each row's images.
modality: img2text
