"""`vllm serve`, with the kernels replaced. The engine's own processes import this module too."""

import os
import sys

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import torch
from vllm.platforms import CpuArchEnum, Platform

# Only for processors that it does not know has vLLM a model runner without Triton.
Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)

from vllm import _cpu_ops  # noqa: E402

from lib.vllm_on_cpu import kernels  # noqa: E402

for name in vars(kernels).keys() & vars(_cpu_ops).keys():
    if "cpu" in name:
        setattr(_cpu_ops, name, getattr(kernels, name))
torch.ops._C.init_cpu_memory_env = lambda _: None

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    native = ["--enforce-eager", "--dtype=float32", '--compilation-config={"custom_ops":["none"]}']
    sys.argv[1:] = ["serve", *sys.argv[1:], *native]
    main()
