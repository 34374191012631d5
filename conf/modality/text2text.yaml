# @package _global_
# Answer each prompt or conversation.
modality: text2text
