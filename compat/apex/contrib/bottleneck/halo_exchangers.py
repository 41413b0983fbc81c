"""Ways for ranks that hold slices of an image to trade the rows at their edges."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class HaloExchanger:
    """`ranks` are the global ranks that share an image, from its first slice to its last."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks):
            raise ValueError(f"rank_in_group is {rank_in_group}, but the group has {len(ranks)} ranks.")
        self.ranks, self.rank_in_group, self.group_size = list(ranks), rank_in_group, len(ranks)
        self.left_zero, self.right_zero = rank_in_group == 0, rank_in_group == len(ranks) - 1
        self.left_rank = -1 if self.left_zero else ranks[rank_in_group - 1]
        self.right_rank = -1 if self.right_zero else ranks[rank_in_group + 1]

    def _exchange(self, left: Tensor, right: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The left neighbour's right halo and the right one's left halo, or zeros. They fill the last two, if given."""
        given = [halo for halo in (left_input_halo, right_input_halo) if halo is not None]
        shapes = [tuple(halo.shape) for halo in (left_output_halo, right_output_halo, *given)]
        if len(given) == 1 or len(set(shapes)) > 1:
            raise ValueError(f"An exchange takes two or four halos of one shape, not {shapes}.")
        left, right = self._exchange(left_output_halo, right_output_halo)
        return (given[0].copy_(left), given[1].copy_(right)) if given else (left, right)


def _for_wire(halo: Tensor, group: Any = None) -> Tensor:
    """Gloo sends only from the host, and learnt bfloat16 late."""
    halo = halo.detach()
    if dist.get_backend(group) == "gloo":
        halo = halo.to("cpu", torch.float32 if halo.dtype is torch.bfloat16 else halo.dtype)
    return halo.contiguous()


def _like(model: Tensor, received: Tensor | None) -> Tensor:
    return torch.zeros_like(model) if received is None else torch.empty_like(model).copy_(received)


class HaloExchangerNoComm(HaloExchanger):
    """Swaps this rank's own halos. The results are wrong: it serves to time a run without communication."""

    def _exchange(self, left: Tensor, right: Tensor) -> Sequence[Tensor]:
        return right, left


class HaloExchangerAllGather(HaloExchanger):
    """`comm` is the process group of `ranks`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: Any) -> None:
        super().__init__(ranks, rank_in_group)
        self.comm = comm

    def _exchange(self, left: Tensor, right: Tensor) -> Sequence[Tensor]:
        mine = _for_wire(torch.stack([left, right]), self.comm)
        gathered = [torch.empty_like(mine) for _ in self.ranks]
        dist.all_gather(gathered, mine, self.comm)
        from_left = None if self.left_zero else gathered[self.rank_in_group - 1][1]
        from_right = None if self.right_zero else gathered[self.rank_in_group + 1][0]
        return _like(right, from_left), _like(left, from_right)


class HaloExchangerSendRecv(HaloExchanger):
    def _exchange(self, left: Tensor, right: Tensor) -> Sequence[Tensor]:
        operations, received = [], {}
        for neighbour, halo in ((self.left_rank, left), (self.right_rank, right)):
            if neighbour >= 0:
                sent = _for_wire(halo)
                received[neighbour] = torch.empty_like(sent)
                operations += [dist.P2POp(dist.isend, sent, neighbour)]
                operations += [dist.P2POp(dist.irecv, received[neighbour], neighbour)]
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()
        return _like(right, received.get(self.left_rank)), _like(left, received.get(self.right_rank))


class HaloExchangerPeer(HaloExchangerSendRecv):
    """Sends and receives like its base class. `peer_pool` is not used, and may be None."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, explicit_nhwc: bool, numSM: int = 0
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM = peer_pool, explicit_nhwc, numSM
