"""Importing this makes a worker sample in vLLM's C++. On a real vocabulary the interpreter is very slow."""

from vllm.v1.worker.cpu import gumbel
from vllm.v1.worker.gpu.sample import sampler

sampler.gumbel_sample = gumbel.gumbel_sample


class Extension:
    """For `--worker-extension-cls`, which has each worker import this module."""
