"""Schedules that exist only as objects: torch schedulers, and plain functions."""
