# @package _global_
# The model's own default for the modality.
bot_task: auto
