"""The intermediate representation: its nodes, their normal form, and the host evaluators."""
