"""The back end of `torch.compile`, which compiles and runs the parts that the front end finds."""
