"""The kernels, in CUDA Python. After a change, `.ci/ptx FOLDER --write` compiles them to `ptx/`; no GPU is needed.

Arguments are raw pointers, so one PTX serves all shapes, and indices are 64-bit. A name with a leading underscore is
an operand whose memory a result has taken over. All arithmetic is on integers, so no result depends on the order in
which threads run. `cuda/growth.py` and `cuda/leaf_sums.py` launch the kernels, and give the shapes.

A block keeps the first `held` leaves or slots in shared memory, and goes straight to global memory for the rest.
"""
