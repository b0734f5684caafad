"""Tracers for the Python objects that a traced function reaches.

    real object       | what the function sees
    ------------------+------------------------------------------------------------
    array, number     | TracedArray, Number: fetched again by every call
    constant          | itself, with a guard on its value
    pure library code | itself (`trust.py`)
    anything else     | a proxy (`proxies.py`)

No mutable object and no unknown code reaches the function unwrapped. A proxy
guards each read and defers each write (`state.py`), and runs Python functions on tracers
(`scopes.py`). Code that is not Python runs only where it has a model (`natives.py`). Any other
operation is a graph break.
"""
