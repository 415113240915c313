"""What each GPU generation can do with FP8."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    name: str  # "sm_90", "gfx942", ...

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        if torch.version.hip:
            return cls(torch.cuda.get_device_properties(device).gcnArchName.split(":")[0])
        major, minor = torch.cuda.get_device_capability(device)
        return cls(f"sm_{major}{minor}")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten; 0 on AMD."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def fnuz(self) -> bool:
        return self.name.startswith("gfx94")

    @property
    def fp8_arithmetic(self) -> bool:
        """Without it Triton has no FP8 type either, and kernels take the codes as bytes."""
        return self.capability >= 89 or self.name.startswith(("gfx94", "gfx95"))

    @property
    def operands_in_registers(self) -> bool:
        """Only sm_90 and sm_100 multiply straight from shared memory. Elsewhere large tiles spill sooner."""
        return self.capability not in range(90, 110)

    @property
    def tma(self) -> bool:
        """sm_120 has it too, but there Triton 3.6 gives every kernel that uses it a stack frame."""
        return self.capability in range(90, 110)

    @property
    def exact_fp8_cast(self) -> bool:
        """On sm_89, Triton 3.6 casts to FP8 through a truncated float16, which misrounds near ties."""
        return self.fp8_arithmetic and self.capability != 89

    def warp_options(self, warps: int) -> dict[str, int]:
        """Launch options. A program gets all the registers that it may have, or ptxas spills to gain occupancy."""
        return {"num_warps": warps} | ({"maxnreg": min(2048 // warps, 255)} if self.capability else {})
