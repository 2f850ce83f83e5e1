"""What the back ends share about a live run: its saved state, cool-downs and open recipes."""
