"""Mixed precision with bfloat16, for the large networks."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return True if `device` supports bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def autocast_if_supported(device: torch.device, enabled: bool) -> AbstractContextManager:
    """Return a bfloat16 autocast context if `enabled` and `has_bfloat16(device)`, and otherwise a null context."""
    return torch.autocast(device.type, torch.bfloat16) if enabled and has_bfloat16(device) else nullcontext()
