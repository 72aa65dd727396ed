"""Runs vLLM's CUDA wheel on a CPU, slowly: `python -m lib.vllm_on_cpu.serve MODEL [FLAGS]`."""
