"""Task presets, prompt templates, stop tokens and reply parsing. Nothing here imports torch."""
