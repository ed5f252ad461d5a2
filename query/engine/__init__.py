"""The vectorised PromQL evaluator.

`engine.py` is the way in. `planner.py` turns a syntax tree into `operators/`, whose labels are all known
before a sample is read. `prepared.py` prices that plan, then runs it one slice of time after another.
Operators pass each other blocks (`blocks.py`): some series by some steps, each entry a cell (`cells.py`).
`scheduler.py` spreads the blocks over threads, and `kernels/` and `histograms/` do the arithmetic.
`encoding/` writes the answer as JSON.
"""
