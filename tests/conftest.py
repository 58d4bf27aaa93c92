import os

os.environ["JAX_PLATFORMS"] = "cpu"

import hypothesis
import jax

import partition as pt

pt.use_cpu_devices(16)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
