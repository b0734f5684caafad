"""The PyTorch front end, which converts AOTAutograd's graphs for `torch.compile`."""
