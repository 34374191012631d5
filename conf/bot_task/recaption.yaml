# @package _global_
# Rewrite the prompt, and draw the rewrite.
bot_task: recaption
