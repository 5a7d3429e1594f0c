"""What this machine has: devices, and the number types that they run natively."""

import gc
import logging
import os
import re

import torch
from torch import Tensor

from minidist.common.errors import InvalidArgument

log = logging.getLogger(__name__)
ADVICE_FOR_DEVICE = {
    "cuda": "Install a CUDA build of torch, and check the driver and CUDA_VISIBLE_DEVICES.",
    "mps": "It needs a Mac with Apple's own chip, and macOS 14 or later.",
}


def device_type(name: str) -> str:
    """What the option `device` comes to here."""
    if name == "auto":  # It chooses only among devices on which the engine has run.
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(name).is_available():
        advice = ADVICE_FOR_DEVICE[name]
        message = f"device={name!r} was asked for, but torch {torch.__version__} sees no such GPU here. {advice}"
        raise InvalidArgument(f"{message} Or use device='cpu'.", "device")
    return name


def pick_device(name: str, local_rank: int) -> torch.device:
    if (kind := device_type(name)) == "cuda":
        return claim_gpu(local_rank)
    if name == "auto" and torch.cuda.device_count():  # The driver lists the cards even when torch cannot use them.
        advice = "Update the driver, or install a torch that was built for an older CUDA."
        log.warning("Running on the CPU: there is a GPU, but torch %s cannot use it. %s", torch.__version__, advice)
    bound_kernel_caches()
    return torch.device(kind)


def pick_dtype(name: str, device: torch.device, saved: str | None) -> torch.dtype:
    if device.type == "cpu":
        automatic = "bfloat16" if cpu_has("avx512_bf16") or cpu_has("amx_tile") else "float32"
    elif device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0):
        automatic = "float16" if saved == "float16" else "bfloat16"  # Equally fast, so keep the checkpoint's bits.
    elif name == "bfloat16":
        message = f"{torch.cuda.get_device_name(device)} has no bfloat16, which needs compute capability 8.0."
        raise InvalidArgument(f"{message} Use float16, or float32 for a model that overflows in float16.", "dtype")
    else:
        automatic = "float16"  # If the model overflows in it, `start_engine` starts again in float32.
    dtype: torch.dtype = getattr(torch, automatic if name == "auto" else name)
    return dtype


def bound_kernel_caches() -> None:
    """oneDNN compiles a kernel for each shape of product, and with requests of mixed lengths new shapes keep coming.

    Each takes about 0.6 MB, and by default 1,024 are kept. Compiling one again takes only a millisecond.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # Its own cache, and torch's in front of it.
        os.environ.setdefault(name, "256")


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def upload(values: object, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Host numbers as a tensor on `device`. Only a Mac must wait, since it may read the source after that is freed."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type != "mps")


# ---- Taking a GPU for this rank, and giving its memory back


def claim_gpu(local_rank: int) -> torch.device:
    """Make this rank's card the calling thread's device."""
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    _check_kernels(device)
    torch.cuda.set_device(device)
    # Newer torch hands some ordinary calls to Triton and other compilers, such as the outer product in transformers'
    # RoPE. Those fail on a machine with no C compiler, so all of them go back to torch's own kernels.
    if overrides := getattr(torch.backends, "python_native", None):
        overrides.disable_dispatch_keys("CUDA")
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
