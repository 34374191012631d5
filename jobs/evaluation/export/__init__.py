"""Writing runs in the layouts that benchmark scorers and data loaders read."""
