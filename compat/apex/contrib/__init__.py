from apex._probing import importing_getattr

__getattr__ = importing_getattr(
    __name__,
    "bottleneck cudnn_gbn fmha gpu_direct_storage groupbn multihead_attn nccl_allocator nccl_p2p openfold_triton "
    "peer_memory sparsity torchsched",
)
