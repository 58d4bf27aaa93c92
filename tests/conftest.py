import os

# scripts/check_accelerator.py names another, for the tests that can run there.
os.environ["JAX_PLATFORMS"] = os.environ.get("PARTITION_TEST_PLATFORMS", "cpu")

import hypothesis
import jax

import partition as pt

pt.use_cpu_devices(16)
jax.devices()  # starts the back end, so that no command under test can change the count
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
