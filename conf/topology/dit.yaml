# @package _global_
# The image model alone, from prompts or from an earlier run's thoughts.
topology: dit
