"""Plain numbers: checking a user's, the limits on sizes, and the operations of formulas."""
