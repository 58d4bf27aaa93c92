"""Molecular dynamics of a silicon crystal with Nequix, unchanged, on several devices.

    python scripts/simulate_nequix.py parts.png [--weights nequix-mp-1.nqx] [--cells 6 3 2]

It draws each atom in its owner's colour, and the energies. Without Nequix's published weights it
uses a small random model. The exit status is 1 if the total energy drifts. It needs the extra
`demo`, and: pip install equinox jraph e3nn-jax ase matscipy; pip install --no-deps nequix
"""

import argparse
import sys
from typing import Any

import partition as pt

parser = argparse.ArgumentParser(description="Simulate silicon with Nequix on several devices.")
parser.add_argument("picture", help="where to draw the parts and the energies")
parser.add_argument("--weights", help="a .nqx file")
parser.add_argument("--cells", type=int, nargs=3, default=[6, 3, 2], help="of eight atoms each")
parser.add_argument("--steps", type=int, default=30, help="of 2 fs")
parser.add_argument("--devices", type=int, default=4)
options = parser.parse_args()
pt.use_cpu_devices(options.devices)  # before these libraries start JAX

import jax  # noqa: E402
import matplotlib.pyplot as plt  # noqa: E402
import numpy as np  # noqa: E402
from ase import units  # noqa: E402
from ase.build import bulk  # noqa: E402
from matscipy.neighbours import neighbour_list  # noqa: E402
from nequix.model import Nequix, load_model  # noqa: E402

SKIN, STEP, KELVIN = 0.6, 2 * units.fs, 300  # a list holds until an atom has moved by half the skin

if options.weights:
    model, settings = load_model(options.weights)
    silicon = sorted(settings["atomic_numbers"]).index(14)
else:
    sizes = {"lmax": 1, "hidden_irreps": "4x0e + 4x1o", "n_layers": 2, "avg_n_neighbors": 16}
    model, silicon = Nequix(jax.random.key(0), 1, cutoff=4.0, scale=0.1, **sizes), 0
atoms = bulk("Si", cubic=True).repeat(options.cells)
species, mass = np.full(len(atoms), silicon), atoms.get_masses()[0]


def energy(positions: Any, offsets: Any, senders: Any, receivers: Any) -> Any:
    displacements = positions[senders] - positions[receivers] + offsets
    return model.node_energies(displacements, species, senders, receivers).sum()


def neighbours() -> tuple[np.ndarray, ...]:
    receivers, senders, shifts = neighbour_list("ijS", atoms, model.cutoff + SKIN)
    return shifts @ atoms.cell.array, senders, receivers


forces = pt.split(jax.value_and_grad(energy), options.devices)  # in place of jax.jit
graph, listed = neighbours(), atoms.get_positions()
print(plan := forces.plan(atoms.positions, *graph))

speeds = np.random.default_rng(0).normal(0, (units.kB * KELVIN / mass) ** 0.5, (len(atoms), 3))
gradient, history = np.asarray(forces(atoms.positions, *graph)[1]), []
for _ in range(options.steps):  # velocity Verlet
    speeds -= STEP / 2 * gradient / mass
    atoms.positions += STEP * speeds
    if np.linalg.norm(atoms.positions - listed, axis=1).max() > SKIN / 2:
        graph, listed = neighbours(), atoms.get_positions()
    potential, gradient = map(np.asarray, forces(atoms.positions, *graph))
    speeds -= STEP / 2 * gradient / mass
    history.append([potential / len(atoms), mass / 2 * (speeds**2).sum() / len(atoms)])

potential, kinetic = np.transpose(history)
drift = np.ptp(potential + kinetic) / kinetic.max()
print(f"{len(atoms):,} atoms at {potential[0]:.2f} eV each")
print(f"The total energy drifts by {drift:.2%} of the kinetic energy.")

figure, (parts, energies) = plt.subplots(1, 2, figsize=(11, 3.4), layout="constrained")
x, y, z = atoms.positions.T
parts.scatter(x + z / 8, y + z / 8, c=plan.owners(len(atoms)) % 10, cmap="tab10", vmin=0, vmax=10)
parts.set(title=f"owners of the atoms, on {options.devices} devices", xlabel="Å", aspect=1)
potential -= potential[0]
for name, curve in {
    "potential": potential,
    "kinetic": kinetic,
    "total": potential + kinetic,
}.items():
    energies.plot(2 * np.arange(1, len(curve) + 1), 1000 * curve, label=name)
energies.set(title="energy of an atom", xlabel="fs", ylabel="meV")
energies.legend()
figure.savefig(options.picture, dpi=80)
sys.exit(bool(drift > 0.02))
