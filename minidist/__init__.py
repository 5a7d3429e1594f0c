"""minidist: a small, complete LLM inference engine in plain PyTorch.

The names in `__all__` are the public Python API. Everything else is internal and may change.
Importing this package imports neither torch nor transformers, so that workers and `--help` start quickly.
"""

from minidist.platform import requirements  # noqa: F401  # isort: skip

from minidist.common.errors import EngineError
from minidist.common.flags import EngineArgs
from minidist.common.outputs import CompletionOutput, Delta, Logprob, RequestOutput, Stats, ToolCall, WorkerInfo
from minidist.common.plugins import (
    register_architecture,
    register_layer_hook,
    register_logits_processor,
    register_scheduling_policy,
)
from minidist.common.sampling_params import SamplingParams, StructuredOutputsParams
from minidist.common.spec import ModelSpec, WeightNames
from minidist.common.version import VERSION
from minidist.llm import LLM

__version__ = VERSION
__all__ = [
    "LLM",
    "CompletionOutput",
    "Delta",
    "EngineArgs",
    "EngineError",
    "Logprob",
    "ModelSpec",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "ToolCall",
    "WeightNames",
    "WorkerInfo",
    "register_architecture",
    "register_layer_hook",
    "register_logits_processor",
    "register_scheduling_policy",
]
