"""How `recover` finds a recipe from logged rates.

A plain curve fit would give a total of 9,998.7, and would not say whether other values fit too.
So the aim here is not the least error: any values that put every row within its tolerance fit,
and the roundest of those are taken to be what a person wrote.

`families` models each recipe as a curve, `solver` finds values that fit, and `rounding` makes them
round. `candidates` ranks the results, and `ambiguity` checks that the log determines the best one.
`skips` and `lags` search in another way, for runs in which updates were skipped.
"""
