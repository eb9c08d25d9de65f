"""The processor that machine code is compiled for."""


def processor() -> tuple[str, str]:
    """Its name and its features, as LLVM knows them."""
    from llvmlite import binding

    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
