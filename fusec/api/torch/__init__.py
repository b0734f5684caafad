"""The back end of `torch.compile`, which compiles and runs the parts that the front end finds."""

from fusec.collector import tenured_objects

# torch imports the back end by name, when a collection would scan all of torch and the model.
with tenured_objects():
    from fusec.api.torch import backend  # noqa: F401
