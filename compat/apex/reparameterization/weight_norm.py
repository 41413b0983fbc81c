from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, linalg, nn

from apex.reparameterization.reparameterization import Reparameterization
from apogee._runtime.tensors import compute_dtype


def _norm(weight: Tensor, dim: int | None) -> Tensor:
    wide = weight.to(compute_dtype([weight.dtype]))
    if dim is None:
        return linalg.vector_norm(wide)
    if not -weight.dim() <= dim < weight.dim():
        raise IndexError(f"dim is {dim}, but the weight has {weight.dim()} dimensions.")
    return linalg.vector_norm(wide, dim=[d for d in range(weight.dim()) if d != dim % weight.dim()], keepdim=True)


class WeightNorm(Reparameterization):
    """w = g * v / |v|, with the norm over all dimensions but `dim`, or over all if that is None."""

    def reparameterize(self, name: str, weight: Any, dim: Any) -> tuple[Sequence[str], Sequence[Tensor]]:
        magnitude = nn.Parameter(_norm(weight.detach(), dim).to(weight.dtype))
        return [f"{name}_g", f"{name}_v"], [magnitude, weight]  # the same Parameter, so tied weights stay tied

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        owner, last = self.get_module_and_name(self.module if module is None else module, name or self.name)
        magnitude, direction = getattr(owner, f"{last}_g"), getattr(owner, f"{last}_v")
        norm = _norm(direction, self.dim)
        return (direction.to(norm.dtype) * (magnitude / norm)).to(direction.dtype)
