"""Formulas and conventions that several dialects, or a dialect and `from_torch`, share."""
