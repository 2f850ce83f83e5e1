"""Schedules that exist only as objects: torch schedulers, and plain functions.

An object may run any code, so in general its schedule can only be found by calling it. `tabulate`
does that for a function, and `torch_replay` for a copy of a scheduler. A table is large and cannot
be extended, so `live_torch` first asks `torch_objects` for a formula.
"""
