"""From command-line arguments to validated, frozen plans."""
