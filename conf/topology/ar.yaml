# @package _global_
# The text model alone. With an image modality it writes only the thoughts.
topology: ar
