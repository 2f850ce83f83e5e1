"""Schedule files: bytes to text, text to plain data, plain data to schedules, and back."""
