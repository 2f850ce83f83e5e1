"""How `recover` works: fit each family of recipes, round its parameters, then doubt the result.

`skips` looks for recipes in another way, for runs in which updates were skipped.
"""
