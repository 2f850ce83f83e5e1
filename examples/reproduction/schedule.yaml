lrsched: 1
type: warmup_cosine
peak: 1e-2
total: 200
warmup: 10%
end: 10%
