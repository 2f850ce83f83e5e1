"""How `recover` works: fit each family of recipes, round its parameters, then doubt the result."""
