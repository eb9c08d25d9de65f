"""One fit on all the devices of a machine. Without accelerators, four simulated CPU devices stand in for them.

python examples/many_devices.py
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb

jax.config.update("jax_num_cpu_devices", 4)


def log_cosh(raw, y):
    return jnp.logaddexp(raw - y, y - raw) - np.log(2)


rng = np.random.default_rng(0)
X = rng.normal(size=(24_000, 8)).astype(np.float32)
y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.standard_t(3, len(X))
config = jb.Config(n_estimators=50, max_depth=4, learning_rate=0.3, subsample=0.8)

models = []
for mesh in jax.make_mesh((jax.device_count(),), ("data",)), None:
    train = jb.dataset(X[:20_000], y[:20_000], mesh=mesh)
    valid = jb.dataset(X[20_000:], y[20_000:], like=train)
    models.append(jb.fit(log_cosh, train, config, valid=valid))
    print(f"{train}: validation loss {models[-1].history['valid'][-1]:.5f}")

print("Largest difference between their predictions:", abs(models[0].predict(X) - models[1].predict(X)).max())
