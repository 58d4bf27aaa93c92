"""Finds the genes behind a simulated disease, with a SNP → gene → pathway net.

    python scripts/train_pathways.py

The net is built from two edge lists. It takes int8 genotypes and two covariates, weighs the rare
cases up, and has an L1 penalty. It keeps the epoch with the lowest validation loss. Genes are
ranked by how much the logit moves with them. The exit status is 1 unless the planted genes come
first.
"""

import argparse
import sys
from typing import Any

import numpy as np
import optax

import partition as pt

PLANTED, L1 = 6, 0.001

parser = argparse.ArgumentParser(description="Find planted genes with a pathway net.")
parser.add_argument("--people", type=int, default=12_000)
parser.add_argument("--genes", type=int, default=1_000)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
pt.use_cpu_devices(2)
rng = np.random.default_rng(options.seed)

# The annotation, as it would come from two files of edges, in no particular order.
all_genes = [f"GENE{n}" for n in range(options.genes)]
gene_of = rng.choice(all_genes, 10 * options.genes)
snps = np.array([f"rs{n}" for n in range(len(gene_of))])  # the columns of the genotypes
shuffled = rng.permutation(len(snps))
in_gene = snps[shuffled], gene_of[shuffled]
members = np.repeat(np.unique(gene_of), 2)
in_pathway = members, [f"PATHWAY{n}" for n in rng.integers(options.genes // 10, size=len(members))]

# The cohort. Risk comes from the SNPs of a few genes and from age, and 15% are cases.
frequencies = rng.uniform(0.1, 0.5, len(snps))
genotypes = np.stack([rng.binomial(2, frequencies).astype(np.int8) for _ in range(options.people)])
covariates = np.stack(
    [rng.standard_normal(options.people), rng.integers(2, size=options.people)], 1
)
planted = rng.choice(np.unique(gene_of), PLANTED, replace=False).tolist()
risk = 1.5 * covariates[:, 0] + 1.5 * rng.standard_normal(options.people)
for gene in planted:
    burden = genotypes[:, gene_of == gene] @ rng.standard_normal((gene_of == gene).sum())
    risk += burden / burden.std()
data = {"snps": genotypes, "covariates": covariates, "y": risk > np.quantile(risk, 0.85)}
split, tested = options.people * 7 // 10, options.people * 17 // 20
train, validation, test = (
    {name: array[rows] for name, array in data.items()}
    for rows in (slice(split), slice(split, tested), slice(tested, None))
)

# Each layer's sources are in the order of its input.
to_genes, _, genes = pt.edge_matrix(*in_gene, sources=snps)
to_pathways, _, pathways = pt.edge_matrix(*in_pathway, sources=genes)
x, extra = pt.Input((len(snps),), name="snps"), pt.Input((2,), name="covariates")
y = pt.Sparse(1, to_genes, activation="tanh", name="genes")(pt.Rescale(1, -0.6)(x))
y = pt.Sparse(1, to_pathways, activation="tanh", name="pathways")(y)
model = pt.Model([x, extra], pt.Dense(1, name="logit")(pt.Concat()(pt.Flatten()(y), extra)))


def loss(net: pt.Network, batch: dict[str, Any]) -> Any:
    errors = optax.sigmoid_binary_cross_entropy(net(batch)[:, 0], batch["y"])
    return errors + L1 * abs(net.weights("genes")["kernel"]).sum()


rate = optax.cosine_decay_schedule(0.01, options.epochs * -(-split // 128))
# All paths to the logit start open. Behind a weight near zero, L1 would end any gene.
start = {
    "pathways": np.full((to_pathways.nnz, 1, 1), 0.2),
    "logit": np.ones((len(pathways) + 2, 1)) / 2,
}
run = pt.train(
    model,
    train,
    loss=loss,
    class_weight="balanced",
    validation_data=validation,
    test_data=test,
    metrics=["auc"],
    patience=10,
    weights={name: {"kernel": kernel} for name, kernel in start.items()},
    optimizer=optax.adam(rate),
    epochs=options.epochs,
    devices=2,
)
print(f"test AUC {run.summary['test_auc']:.3f}, at epoch {run.summary['best_epoch']}")

# A gene's strength is the size of its SNPs' weights, times that of its paths to the logit.
weights = {name: own["kernel"].ravel() for name, own in run.network.get_weights().items()}
incoming = np.sqrt(np.bincount(model.edges("genes")[1], weights["genes"] ** 2))
gene, pathway = model.edges("pathways")
strength = incoming * np.abs(np.bincount(gene, weights["pathways"] * weights["logit"][pathway]))
ranked = np.argsort(-strength)
for index in ranked[: PLANTED + 3]:
    print(f"{genes[index]:<10}{strength[index]:>7.3f}{'  planted' * (genes[index] in planted)}")
found = sum(genes[index] in planted for index in ranked[:PLANTED])
print(
    f"{found} of the {PLANTED} planted genes lead, among {len(genes)} in {len(pathways)} pathways"
)
sys.exit(found < PLANTED)
