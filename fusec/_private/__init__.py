"""Every use of a dependency's private API, in one module for each dependency.

No module here imports another's dependency, or the rest of fusec. Each has tests, in
tests/private, that fail if the API that it relies on changes.
"""
