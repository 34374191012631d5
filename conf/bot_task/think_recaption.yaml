# @package _global_
# Reason, rewrite the prompt, and draw the rewrite.
bot_task: think_recaption
