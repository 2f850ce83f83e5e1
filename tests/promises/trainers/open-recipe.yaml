lrsched: 1
type: wsd
warmup: 25%
decay: 1 epoch
