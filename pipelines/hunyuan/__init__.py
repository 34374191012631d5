"""HunyuanImage-3 in plain PyTorch: one decoder that both writes and draws."""
