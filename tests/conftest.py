import gc
import os
from importlib.metadata import version

# scripts/checks/accelerator.py names another, for the tests that can run there.
os.environ["JAX_PLATFORMS"] = os.environ.get("PARTITION_TEST_PLATFORMS", "cpu")

os.environ["PARTITION_CALIBRATION"] = os.devnull  # so that predictions are the presets'

# Most of the tests' time is compiling. With XLA_FLAGS set, even to nothing, these are left out.
QUICK_COMPILING = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if version("jaxlib").startswith("0.10."):  # later ones have only the slower generator of code
    QUICK_COMPILING.append("--xla_cpu_use_fusion_emitters=false")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILING))

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from partition.runtime.mesh.devices import divide_cpu  # noqa: E402

divide_cpu(16)
jax.devices()  # starts the back end, so that no command under test can change the count
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # which makes lowering quicker

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One for each worker, and empty at the start. Each run compiles its steps anew."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
    # JAX keeps millions of objects, which Python would otherwise search for cycles again and again.
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture
def with_card(monkeypatch, caplog):
    """kernel="cuda" works, on a stand-in if need be, and may not fall back to the portable one."""
    import stand_in

    monkeypatch.setattr("partition.kernels.choice.find_card", stand_in.card)
    with jax.default_matmul_precision("highest"):
        yield
    assert not [each for each in caplog.get_records("call") if "trial" in each.getMessage()]
