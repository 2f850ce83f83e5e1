"""The functions that make schedules: `parts`, whole `recipes` of them, and `edits` of either."""
