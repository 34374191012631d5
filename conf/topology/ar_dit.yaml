# @package _global_
# The text model thinks or recaptions, then the image model draws.
topology: ar_dit
