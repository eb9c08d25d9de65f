"""One fit in two processes, each with rows of its own. Both run here, and talk over 127.0.0.1 only.

python examples/many_hosts.py
"""

import socket
import subprocess
import sys

import jax
import numpy as np

import jaxboost as jb

PROCESSES = 2


def connect(rank, port, heartbeat_seconds=100):
    """Join the other processes. On a cluster, call `jax.distributed.initialize` with the first host's address."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=heartbeat_seconds,
    )
    # CPU collectives listen wherever the host's name resolves to, and JAX 0.10 to 0.12 have no setting for that.
    from jax._src import distributed, xla_bridge
    from jax.extend.backend import register_backend_factory
    from jaxlib._jax import make_gloo_tcp_collectives

    collectives = make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
    register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives), fail_quietly=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def own_rows(seed, rows):
    """What a process would read from its own files. The second one alone has seen a "night" shift."""
    rng = np.random.default_rng(seed)
    X = {"load": rng.normal(size=rows), "shift": rng.choice(["early", "late", "night"][: 2 + seed % 2], rows)}
    return X, np.sin(2 * X["load"]) + (X["shift"] == "night") + 0.3 * rng.normal(size=rows)


def train(rank):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    data = jb.dataset(*own_rows(rank, 5000 + 3000 * rank), mesh=mesh)
    valid = jb.dataset(*own_rows(rank + PROCESSES, 1000), like=data)
    config = jb.Config(n_estimators=500, max_depth=3, learning_rate=0.3, early_stopping_rounds=10)
    model = jb.fit(jb.losses.squared(), data, config, valid=valid)
    print(
        f"Process {rank}: {data.n_rows} of {data.shards.n_rows} rows, shifts {data.columns[1].categories}, "
        f"{model.n_rounds} rounds, validation loss {model.history['valid'][model.n_rounds]:.5f}"
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        jax.config.update("jax_platforms", "cpu")
        connect(int(sys.argv[1]), int(sys.argv[2]))
        train(int(sys.argv[1]))
    else:
        port = str(free_port())
        workers = [subprocess.Popen([sys.executable, __file__, str(rank), port]) for rank in range(PROCESSES)]
        sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419 (it waits for all of them)
