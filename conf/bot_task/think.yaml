# @package _global_
# Reason first.
bot_task: think
