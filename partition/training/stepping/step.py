"""A whole training step as one program. The network may be abstract, to compile the step alone."""

from typing import Any

import jax

from partition.data import Batch
from partition.runtime import Network
from partition.runtime.execution.program import ByLayer
from partition.runtime.mesh.devices import along
from partition.training.job import Job, Leaves
from partition.training.optimizer.states import mirrored
from partition.training.stepping.objective import Objective, apply_gradient
from partition.training.stepping.touched import Touched


class TrainingStep:
    """`start(weights)` gives the optimiser's state. `run(weights, state, running, fixed, batch)`
    gives the loss and the next of its first three, and uses up the weights and the state."""

    def __init__(self, job: Job, network: Network, all_reduce: str = "native") -> None:
        objective, optimizer = Objective(job, network, all_reduce), job.optimizer
        assert optimizer is not None
        program, leaves = network.program, job.leaves(network)
        self.fixed, real = (leaves.frozen, objective.tables), program.real_rows(leaves.trained)
        trained, running, _ = map(program.shardings, leaves)
        whole = along(program.mesh, None)

        def sharding_of_state(path: Any, leaf: Any) -> Any:
            found = mirrored(leaves.trained, path, [leaf])
            return leaves.trained[found[0]][found[1]].sharding if found else whole

        def step(weights: ByLayer, state: Any, running: ByLayer, fixed: Any, batch: Batch) -> Any:
            frozen, tables = fixed
            flow = program.plan.dataflow
            ids = {layer: batch.arrays[flow.lookups[layer]].ids for layer in job.pulled}
            touched = Touched(program.mesh, ids)
            some, own_state, frozen = touched.take((weights, state, frozen))
            loss, gradient, running = objective.gradient(
                Leaves(some, running, frozen), tables, batch
            )
            updated = apply_gradient(optimizer, flow.bounds, some, own_state, gradient, real, loss)
            return loss, *touched.put(updated, (weights, state)), running

        # Left to itself, jit would put the optimiser's whole state on one device.
        abstract = jax.eval_shape(optimizer.init, leaves.trained)
        state = jax.tree.map_with_path(sharding_of_state, abstract)
        self.start = jax.jit(optimizer.init, out_shardings=state)
        shardings = whole, trained, state, running
        self.run = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings)
