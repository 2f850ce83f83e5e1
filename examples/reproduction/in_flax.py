"""The same transformer in Flax NNX, its training loop, and the way between the two layouts."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from in_torch import HEADS, LENGTH, TOKENS, WIDTH


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(TOKENS, WIDTH, dtype=float, rngs=rngs)  # Or it rounds to float32.
        self.place = nnx.Embed(LENGTH, WIDTH, dtype=float, rngs=rngs)
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.place(jnp.arange(LENGTH))
        q, k, v = jnp.unstack(
            self.qkv(self.norm1(x)).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS), axis=2
        )
        # Written out, because the stock attention takes its softmax in float32.
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        shares = jax.nn.softmax(scores, where=jnp.tri(LENGTH, dtype=bool))
        x = x + self.out(jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape))
        x = x + self.down(jax.nn.gelu(self.up(self.norm2(x)), approximate=False))
        return self.embed.attend(x)


GRAPH, _ = nnx.split(Transformer(nnx.Rngs(0)))
# What Flax calls each layer's "weight". The others have a "kernel", which it keeps transposed.
WEIGHT = {"embed": "embedding", "place": "embedding", "norm1": "scale", "norm2": "scale"}


def to_tree(named):
    tree = {}
    for name, array in named.items():
        layer, key = name.split(".")
        key = WEIGHT.get(layer, "kernel") if key == "weight" else key
        tree.setdefault(layer, {})[key] = array.T if key == "kernel" else array
    return tree


def from_tree(tree):
    return {
        f"{layer}.{'bias' if key == 'bias' else 'weight'}": array.T if key == "kernel" else array
        for layer, arrays in tree.items()
        for key, array in arrays.items()
    }


def loss(params, batch):
    logits = nnx.merge(GRAPH, params)(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def train(tx, params, opt_state, batches):
    def step(carry, batch):
        params, opt_state = carry
        updates, opt_state = tx.update(jax.grad(loss)(params, batch), opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(step, (params, opt_state), batches)[0]
