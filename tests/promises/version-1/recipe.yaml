lrsched: 1
type: wsd
peak: 2e-4
total: 1_000
warmup: 20
decay: 10%
shape: 1-sqrt
