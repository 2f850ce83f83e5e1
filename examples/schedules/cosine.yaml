lrsched: 1
type: warmup_cosine
peak: 3e-4
total: 100_000
warmup: 2000
end: 10%
