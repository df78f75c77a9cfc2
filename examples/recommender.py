"""A click model in which every feature field has its own small layer, all run by one `jaxgemm.batch_fc`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgemm

Params = dict[str, Array]

FIELD_COUNT, VOCABULARY_SIZE, EMBEDDING_WIDTH, HIDDEN_WIDTH, BATCH_SIZE = (
    8,
    20,
    11,
    9,
    256,
)  # narrow and odd widths need no padding
LEARNING_RATE = 0.5


def compute_click_logits(params: Params, features: Array) -> Array:
    """`features` is [fields, batch]: one id in each field for each impression."""
    embedded = params["tables"][jnp.arange(FIELD_COUNT)[:, None], features]
    hidden = jax.nn.relu(jaxgemm.batch_fc(embedded, params["w"], params["bias"]))
    return jnp.einsum("sbh,sh->b", hidden, params["head"])


def compute_log_loss(params: Params, features: Array, clicks: Array) -> Array:
    logits = compute_click_logits(params, features)
    return jnp.mean(jax.nn.softplus(logits) - clicks * logits)


@jax.jit
def run_train_step(params: Params, features: Array, clicks: Array) -> tuple[Params, Array]:
    loss, gradients = jax.value_and_grad(compute_log_loss)(params, features, clicks)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), loss


def main(step_count: int = 200) -> list[float]:
    rng = np.random.default_rng(0)
    initial_params = {
        "tables": rng.normal(0, 1, (FIELD_COUNT, VOCABULARY_SIZE, EMBEDDING_WIDTH)),
        "w": rng.normal(0, EMBEDDING_WIDTH**-0.5, (FIELD_COUNT, EMBEDDING_WIDTH, HIDDEN_WIDTH)),
        "bias": np.zeros((FIELD_COUNT, HIDDEN_WIDTH)),
        "head": np.zeros((FIELD_COUNT, HIDDEN_WIDTH)),
    }
    params = {name: jnp.asarray(value, jnp.float32) for name, value in initial_params.items()}
    true_logits = rng.normal(0, 2, (FIELD_COUNT, VOCABULARY_SIZE))  # each id's term in the true click log-odds

    losses = []
    for step in range(1, step_count + 1):
        features = rng.integers(0, VOCABULARY_SIZE, (FIELD_COUNT, BATCH_SIZE))
        clicks = np.take_along_axis(true_logits, features, 1).sum(0) > rng.logistic(size=BATCH_SIZE)
        params, loss = run_train_step(params, features, clicks)
        losses.append(float(loss))
        if step == 1 or step % 50 == 0:
            print(f"step {step:3}  log loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
