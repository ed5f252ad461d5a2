"""The guard prices, admits, schedules, meters and stops every read.

A `Read` (read.py) says what to do. The `Guard` (guard.py) opens a `ReadRequest` for it, checks the client's
budgets, and has the threads of a lane (lanes.py) take a `Run` (run.py) through its states. A tiny read
needs neither (tiny.py).
"""
