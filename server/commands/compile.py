import time


def command() -> None:
    """Compile the kernels into their cache, so that the first start is as fast as later ones.

    The cache is beside the package, or in NUMBA_CACHE_DIR if that is set. It is specific to the processor
    model, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name the same target here and when serving.
    """
    from promlake.server.kernels import compile_kernels, missing_kernels

    missing = missing_kernels()
    if not missing:
        print("All kernels are already compiled.")
        return
    print(f"Compiling {len(missing)} kernels...", flush=True)
    started = time.monotonic()
    compile_kernels(missing)
    print(f"Compiled in {time.monotonic() - started:.0f} s.")
