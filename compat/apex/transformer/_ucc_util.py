"""Whether torch.distributed has the UCC backend: built in, or from the plug-in that registers it on import."""

import importlib
import importlib.util

import torch.distributed as dist

HAS_UCC = hasattr(dist, "is_ucc_available") and dist.is_ucc_available()
if not HAS_UCC and importlib.util.find_spec("torch_ucc") is not None:
    importlib.import_module("torch_ucc")
    HAS_UCC = True
