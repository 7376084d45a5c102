"""Compiles each Triton kernel down to machine code for two GPUs, with none at hand."""

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from certens.engine.forms.conv import triton_kernel
from certens.engine.forms.conv.fused import Fused
from certens.engine.forms.conv.triton_stages import Stage
from certens.sampling import noise_kernel


def compiled(kernel, types, constants, target):
    warps = constants.pop("num_warps", 4)
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.split()) if kind[0] == "*"}
    source = ASTSource(kernel, signature, constants, aligned)
    found = triton.compile(source, GPUTarget("cuda", target, 32), {"num_warps": warps})
    assert found.asm["cubin"] and found.metadata.shared <= 99 * 1024  # what every such GPU has
    return found.asm["ptx"]


layer = Fused(nn.Conv2d(32, 32, 3, padding=1), torch.Size([1, 32, 16, 16]), True, torch.float16)
for target in (80, 90):
    constants = Stage([layer, layer], adds=False).constants
    code = compiled(triton_kernel.convolve, "*fp16 *fp16 *fp16 *fp32 i32 i32 i32", constants, target)
    print(f"sm_{target} convolve", "with mma" if "mma" in code else "without")
    constants = {"CHANNELS": 3, "AREA": 1024, "BLOCK": 512}
    compiled(triton_kernel.normalise, "*fp32 *fp16 *fp32 *fp32 i32", constants, target)
    print(f"sm_{target} normalise")
    for uniform in (False, True):
        constants = {"PAIRS": 256, "UNIFORM": uniform, "ADDS": not uniform}
        compiled(noise_kernel._fill, "*i64 " * 5 + "*fp32 *fp32 *fp32 *fp64 i32 fp32 i32", constants, target)
    print(f"sm_{target} _fill")
