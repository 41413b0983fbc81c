from apogee.nn.rope import (
    FusedRoPE2DFunc,
    FusedRoPECachedFunc,
    FusedRoPEFunc,
    FusedRoPETHDFunc,
    fused_apply_rotary_pos_emb,
    fused_apply_rotary_pos_emb_2d,
    fused_apply_rotary_pos_emb_cached,
    fused_apply_rotary_pos_emb_thd,
)
