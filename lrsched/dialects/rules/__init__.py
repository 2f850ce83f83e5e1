"""The libraries' formulas, and the helpers that dialects and `from_torch` share."""
