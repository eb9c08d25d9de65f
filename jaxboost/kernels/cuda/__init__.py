"""The NVIDIA backend. `source.py` is compiled ahead to `ptx/`, so running it needs no CUDA package."""
