lrsched: 1
type: inverse_sqrt
peak: 3e-4
warmup: 2000
timescale: 10_000
