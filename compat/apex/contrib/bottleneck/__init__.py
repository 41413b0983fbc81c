from apex.contrib.bottleneck.bottleneck import Bottleneck, SpatialBottleneck
from apex.contrib.bottleneck.halo_exchangers import (
    HaloExchangerAllGather,
    HaloExchangerNoComm,
    HaloExchangerPeer,
    HaloExchangerSendRecv,
)
