"""Calls that fusec does not compile, as `graph.call_host` ops of a reusable trace.

    np.linalg.solve(a, b * 2)      the call
    f(p0, p1)                      its template, with an operand for each tracer (`templates.py`)
    f64[N]                         what it gives for stand-in arrays (`probes.py`)
    graph.call_host %a, %doubled   the op, which checks that guess as it runs (`calls.py`)

Such a call has to depend only on its arguments, and change only those (`libraries.py`). Drawing
random numbers and printing are effects too, but a rerun can make up for them (`running.py`).
"""
