"""Runs examples/expert_parallel.py in two processes on this machine."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from cases import CASES, assert_trees_close, evaluate_in_f64

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
WORKER_PROGRAM = """
import pickle, sys
import jax, expert_parallel
from jax.experimental.multihost_utils import process_allgather

losses, gradients = expert_parallel.main()
gradients = process_allgather(gradients, tiled=True)
with open(f"{jax.process_index()}.pickle", "wb") as file:
    pickle.dump((jax.device_count(), losses, gradients), file)
"""


def test_two_processes_match_single_process_loss_and_gradients(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    python_path = os.pathsep.join(filter(None, [str(EXAMPLES_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": python_path}
    environment["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # the kernels otherwise use TF32
    command = [sys.executable, "-c", WORKER_PROGRAM, f"--coordinator={address}", "--processes=2", "--steps=2"]
    workers = [subprocess.Popen([*command, f"--process={i}"], env=environment, cwd=tmp_path) for i in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    import expert_parallel

    with jax.set_mesh(jax.make_mesh((1,), ("expert",), devices=jax.devices("cpu")[:1])):
        initial_state = jax.device_get(expert_parallel.initialize())

    def run_two_oracle_steps(initial_state):
        parameters, x, target = initial_state

        def compute_loss(parameters):
            logits, ids = jax.lax.top_k(x @ parameters["router"], expert_parallel.TOP_K)
            y = CASES["moe"].jnp_function(x, parameters["w_gate_up"], parameters["w_down"], ids, jax.nn.softmax(logits))
            return jnp.mean((y - target) ** 2)

        first_loss, gradients = jax.value_and_grad(compute_loss)(parameters)
        updated_parameters = jax.tree.map(lambda p, g: p - expert_parallel.LEARNING_RATE * g, parameters, gradients)
        second_loss, gradients = jax.value_and_grad(compute_loss)(updated_parameters)
        return jnp.stack([first_loss, second_loss]), gradients

    expected = evaluate_in_f64(run_two_oracle_steps, initial_state)
    for process_index in range(2):
        device_count, losses, gradients = pickle.loads((tmp_path / f"{process_index}.pickle").read_bytes())
        assert device_count == 4
        assert losses[1] < losses[0]
        assert_trees_close((jnp.array(losses), gradients), expected)
