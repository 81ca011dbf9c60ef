"""The networks as data. `arch` builds them in Paddle and `torch_arch` in PyTorch."""
