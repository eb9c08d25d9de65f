"""The NVIDIA backend. `source/` is compiled ahead to `ptx/`, so running it needs no CUDA package."""
