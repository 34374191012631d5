# @package _global_
# No reasoning.
bot_task: vanilla
