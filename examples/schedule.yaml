# Shared by train_torch.py and train_jax.py.
lrsched: 1
type: wsd
peak: 2e-2
total: 300
warmup: 5%
decay: 20%
shape: 1-sqrt
