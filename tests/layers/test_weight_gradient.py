import pytest
import torch

from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of
from support.machine import needs_torch


@pytest.mark.parametrize(
    "dtype, total_dtype", [(F16, F32), (BF16, F32), (F32, F32), (F64, F64), (F16, F16), (BF16, BF16)], ids=name_of
)
@pytest.mark.parametrize("layout", ["rows", "transposed", "gaps"])
def test_adds_in_place(dtype, total_dtype, layout, device):
    function = wgrad_gemm_accum_fp16 if total_dtype in (F16, BF16) else wgrad_gemm_accum_fp32
    x = torch.randn(3, 5, 16, device=device).to(dtype).requires_grad_()
    grad = torch.randn(8, 5, 3, device=device).to(dtype).permute(2, 1, 0)
    buffer = torch.randn(32, 32, device=device).to(total_dtype)
    view = {"rows": lambda t: t[1:9, :16], "transposed": lambda t: t[:16, :8].t(), "gaps": lambda t: t[:16:2, ::2]}[
        layout
    ]
    want = exact(buffer)
    product, rounded_first = torch.einsum("abo,abi->oi", exact(grad), exact(x)), want.clone()
    view(want).add_(product)
    view(rounded_first).add_(product.to(total_dtype))
    assert function(x, grad, view(buffer)) is None
    if device.type == "cuda" and total_dtype in (F16, BF16):  # cuBLAS may round the product before it adds
        want = torch.where((exact(buffer) - want).abs() < (exact(buffer) - rounded_first).abs(), want, rounded_first)
    assert_rounded(buffer, want)
    assert not buffer.requires_grad


def test_no_rows_add_nothing(device):
    total = torch.ones(3, 4, device=device)
    wgrad_gemm_accum_fp32(total.new_ones(0, 4).half(), total.new_ones(0, 3).half(), total)
    assert_same(total, torch.ones(3, 4))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_torch(2, 4))])
def test_ignores_autocast(compiled, device):
    x, grad = torch.randn(2, 16, 8, device=device).half()
    total = torch.zeros(8, 8, device=device)
    function = (
        torch.compile(wgrad_gemm_accum_fp32, fullgraph=True, backend="aot_eager") if compiled else wgrad_gemm_accum_fp32
    )
    with torch.autocast(device.type, dtype=BF16):
        function(x, grad, total)
    assert_rounded(total, exact(grad).t() @ exact(x))


X, GRAD, TOTAL = torch.ones(2, 4), torch.ones(2, 3), torch.ones(3, 4)


@pytest.mark.parametrize(
    "args, message",
    [
        ((X, GRAD, TOTAL.t()), "d_weight has shape"),
        ((X, GRAD, TOTAL.half()), "d_weight must be torch.float32"),
        ((X, GRAD, TOTAL[:1].expand(3, 4)), "d_weight cannot be written"),
        ((X, GRAD[:1], TOTAL), "d_output has shape"),
        ((X, GRAD.half(), TOTAL), "d_output is torch.float16"),
    ],
)
def test_bad_input(args, message):
    with pytest.raises(RuntimeError, match=message):
        wgrad_gemm_accum_fp32(*args)
    assert bool((TOTAL == 1).all())
