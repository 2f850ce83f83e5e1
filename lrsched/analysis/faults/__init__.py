"""How `audit` explains a log: split it into stretches that each follow one track, then name
what changes from each track to the next."""
