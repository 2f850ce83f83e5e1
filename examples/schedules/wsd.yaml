lrsched: 1
type: wsd
peak: 3e-4
total: 100_000
warmup: 2%
decay: 20%
shape: 1-sqrt
