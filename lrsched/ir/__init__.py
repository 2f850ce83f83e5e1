"""The intermediate representation (IR): its nodes, their normal form, and the host evaluators.

A schedule passes through these modules in order:

1. Builders make a tree of `nodes`, whose base class is in `schedule`.
2. `lowering` flattens the tree into the pieces of `terms`, each of which is one of the `formulas`
   with its numbers. That is the normal form.
3. An evaluator runs the pieces: `terms` with Python floats, `vectorised` with NumPy, and the Optax
   back end with JAX.

`bounds`, `peak`, `outline` and `compare` answer questions about a schedule from its pieces, without
visiting every update. `describe` and `encode` write the tree as text and as data.
"""
