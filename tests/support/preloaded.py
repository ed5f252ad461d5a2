"""Imported only by the process that `forking` forks from. It does what every start of a server would."""

from promlake.server import runtime

runtime.prepare_process()

import promlake.server.api  # noqa: E402
import promlake.server.commands.serve  # noqa: E402
import promlake.server.lifecycle  # noqa: E402, F401
import tests.support.forking  # noqa: E402, F401
from promlake.common.jit import KERNELS  # noqa: E402
from promlake.server.kernels import compile_kernels, missing_kernels  # noqa: E402

compile_kernels(missing_kernels())
for kernel in KERNELS:
    kernel.load()
