import os
import pathlib

import jax
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("JAXBOOST_CACHE_DIR", str(pathlib.Path(__file__).parent.parent / ".jaxboost_cache"))
os.environ["MPLBACKEND"] = "Agg"
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)

QUICK_FILES = {"test_gain.py", "test_grow.py", "test_growth.py", "test_rules.py", "test_predict.py", "test_abi.py"}


def pytest_itemcollected(item):
    is_slow_backend = "[xla" in item.name or "[cuda" in item.name
    if item.path.name in QUICK_FILES and not is_slow_backend:
        item.add_marker(pytest.mark.quick)
