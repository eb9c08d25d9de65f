import os
import pathlib

import jax

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("JAXBOOST_CACHE_DIR", str(pathlib.Path(__file__).parent.parent / ".jaxboost_cache"))
os.environ["MPLBACKEND"] = "Agg"
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
