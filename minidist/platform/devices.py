"""What this machine has: devices, and the number types that they run natively."""

import gc
import logging
import re

import torch
from torch import Tensor

from minidist.common.errors import InvalidArgument

log = logging.getLogger(__name__)


def pick_device(name: str, local_rank: int) -> torch.device:
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        return claim_gpu(local_rank)
    if name == "auto" and torch.cuda.device_count():  # The driver lists the cards even when torch cannot use them.
        advice = "Update the driver, or install a torch that was built for an older CUDA."
        log.warning("Running on the CPU: there is a GPU, but torch %s cannot use it. %s", torch.__version__, advice)
    return torch.device("cpu")


def pick_dtype(name: str, device: torch.device, saved: str | None) -> torch.dtype:
    if device.type == "cpu":
        automatic = "bfloat16" if cpu_has("avx512_bf16") or cpu_has("amx_tile") else "float32"
    elif torch.cuda.get_device_capability(device) >= (8, 0):
        automatic = "float16" if saved == "float16" else "bfloat16"  # Equally fast, so keep the checkpoint's bits.
    elif name == "bfloat16":
        card = torch.cuda.get_device_name(device)
        raise InvalidArgument(f"{card} has no bfloat16, which needs compute capability 8.0. Use float16.", "dtype")
    else:
        automatic = "float16"
    dtype: torch.dtype = getattr(torch, automatic if name == "auto" else name)
    return dtype


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def upload(values: object, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Host numbers as a tensor on `device`, without waiting for the work that is queued there."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


# ---- Taking a GPU for this rank, and giving its memory back


def claim_gpu(local_rank: int) -> torch.device:
    """Make this rank's card the calling thread's device, or say why torch cannot use one."""
    if not torch.cuda.is_available():
        raise InvalidArgument(
            f"device='cuda' was asked for, but torch {torch.__version__} sees 0 GPUs here. "
            "Use device='cpu', or install a CUDA build of torch and check the driver and CUDA_VISIBLE_DEVICES.",
            "device",
        )
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    _check_kernels(device)
    torch.cuda.set_device(device)
    return device


def _check_kernels(device: torch.device) -> None:
    """Otherwise the first op would fail with "no kernel image is available"."""
    major, minor = torch.cuda.get_device_capability(device)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for form, built_major, built_minor in builds:
        # Machine code runs on later cards of its own generation. PTX is compiled by the driver for any later card.
        if (int(built_major), int(built_minor)) <= (major, minor) and (form == "compute" or int(built_major) == major):
            return
    if builds:  # ROCm names its targets in another way.
        wheel = "a cu126 wheel" if (major, minor) <= (9, 0) else "a cu130 or later wheel"
        raise InvalidArgument(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)}, whose compute "
            f"capability is {major}.{minor}. Install {wheel} of torch, or use device='cpu'.",
            "device",
        )


def card_id(device: torch.device) -> str:
    """The same for one card in every process, whichever cards each can see. Empty for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def release_cached_memory() -> None:
    """torch keeps what its tensors have freed, and until it lets go the driver counts that memory as taken."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
