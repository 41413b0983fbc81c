import pytest
import torch

import fused_rotary_positional_embedding as ext
from apex import amp
from apex.transformer.functional import fused_rope as rope
from apogee._ops.rotary import rotate
from apogee._runtime.tensors import is_on_host
from apogee.nn import functional
from apogee.testing import gradcheck, gradgradcheck
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of
from support.machine import needs_torch


def reference(t, cos, sin):
    width = cos.shape[-1]
    u = t[..., :width]
    turned = torch.cat([-u[..., width // 2 :], u[..., : width // 2]], -1)
    return torch.cat([u * exact(cos) + turned * exact(sin), t[..., width:]], -1)


def check(function, t, expected, dy=None):
    t, wide = t.detach().requires_grad_(), exact(t).requires_grad_()
    dy = torch.randn(t.shape, device=t.device).to(t.dtype) if dy is None else dy
    kept, got, want = dy.clone(), function(t), expected(wide)
    (dt,) = torch.autograd.grad(got, t, dy)
    assert got.dtype is dt.dtype is t.dtype
    assert_rounded(got, want.detach(), operations=2)
    assert_rounded(dt, torch.autograd.grad(want, wide, exact(dy))[0], operations=2)
    assert_same(dy, kept)
    return got, dt


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_angles_are_rounded_once(device, dtype):
    t, freqs = torch.randn(3, 2, 9, 128, device=device).to(dtype), 9 * torch.randn(3, 1, 1, 128, device=device)
    angles = freqs.double() if dtype is F64 else freqs
    results = check(
        lambda t: rope.fused_apply_rotary_pos_emb(t, freqs),
        t,
        lambda t: reference(t, angles.cos(), angles.sin()),
    )
    assert all(each.is_contiguous() for each in results)


@pytest.mark.parametrize("dtype, features, width", [(F16, 80, 48), (F32, 7, 6)], ids=name_of)
def test_tables_with_any_strides_and_a_transposed_result(device, dtype, features, width):
    t = torch.randn(2, 3, 4, 2 * features, device=device).to(dtype).transpose(0, 1)[..., features:]
    cos, sin = torch.randn(3, 1, 1, width, 2, device=device).to(dtype).unbind(-1)
    for dy in (t[:1, :, :1].expand(t.shape), t[..., :1].expand(t.shape)):
        results = check(
            lambda t: rope.fused_apply_rotary_pos_emb_cached(t, cos, sin, True),
            t,
            lambda t: reference(t, cos, sin),
            dy,
        )
        assert all(each.transpose(0, 1).is_contiguous() for each in results)


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=name_of)
def test_packed_sequences_and_tokens_outside_them(device, index):
    t, freqs = torch.randn(8, 2, 24, device=device).to(BF16), torch.randn(4, 1, 1, 16, device=device)
    bounds = torch.tensor([1] + [3] * 70 + [4, 7], device=device, dtype=index)
    angles = torch.cat([0 * freqs[:1], freqs[:2], freqs[:1], freqs[:3], 0 * freqs[:1]])[:, 0]
    check(
        lambda t: rope.fused_apply_rotary_pos_emb_thd(t, bounds, freqs),
        t,
        lambda t: reference(t, angles.cos(), angles.sin()),
    )


def test_a_sequence_longer_than_the_table_is_noticed(device):
    t, bounds, freqs = (
        torch.ones(3, 1, 4, device=device),
        torch.tensor([0, 3], device=device),
        torch.zeros(2, 1, 1, 4, device=device),
    )
    if is_on_host(bounds):
        with pytest.raises(RuntimeError, match="freqs has 2 positions"):
            ext.forward_thd(t, bounds, freqs)
    unchecked = (t[:, None], None, freqs.cos(), freqs.sin(), bounds, 1, (0, 1, 2), False)
    result = rotate(*unchecked)[0] if is_on_host(bounds) else ext.forward_thd(t, bounds, freqs)
    assert (result[:2] == 1).all() and result[2].isnan().all()


def test_images(device):
    t, tables = torch.randn(2, 6, 2, 32, device=device).half(), torch.randn(4, 1, 4, 1, 16, device=device)

    def expected(t):
        grid = t.view(2, 2, 3, 2, 32)
        by_row = reference(grid[..., :16], tables[0][:, :2, None], tables[1][:, :2, None])
        by_column = reference(grid[..., 16:], tables[2][:, None, :3], tables[3][:, None, :3])
        return torch.cat([by_row, by_column], -1).view(t.shape)

    got, dt = check(lambda t: rope.fused_apply_rotary_pos_emb_2d(t, 2, 3, *tables), t, expected, t)
    grid = t.view(2, 2, 3, 2, 32).transpose(1, 2).contiguous().transpose(1, 2)
    assert_same([ext.forward_2d(grid, *tables), ext.backward_2d(grid, *tables)], [got, dt])


def small_case(device):
    t = torch.randn(2, 2, 1, 4, device=device, dtype=F64, requires_grad=True)
    return t, torch.randn(2, 1, 1, 4, device=device, dtype=F64), torch.tensor([0, 2], device=device)


FORMS = [getattr(rope, "fused_apply_rotary_pos_emb" + suffix) for suffix in ("", "_cached", "_thd", "_2d")]


def arguments(t, freqs, bounds):
    table = freqs[..., :2].transpose(0, 1)
    return (
        (t, freqs, True),
        (t, freqs, freqs + 1, False),
        (t[:, 0], bounds, freqs),
        (t, 2, 1, table, -table, table, table),
    )


def every_form(*case):
    plain, cached, packed, image = given = arguments(*case)
    return (
        *[form(*args) for form, args in zip(FORMS, given)],
        rope.FusedRoPEFunc.apply(*plain),
        rope.FusedRoPECachedFunc.apply(*cached),
        rope.FusedRoPETHDFunc.apply(*packed),
        rope.FusedRoPE2DFunc.apply(*image[:5], image[5] + 0, image[6] + 0),  # torch.compile refuses repeated inputs
    )


def test_functions_and_the_extension_agree_with_the_functional_forms(device):
    case = small_case(device)
    results = every_form(*case)
    assert_same(results[4:], results[:4])
    for suffix, form, (t, *args) in zip(("", "_cached", "_thd"), FORMS, arguments(*case)):
        want = form(t, *args)
        got = [getattr(ext, name + suffix)(t, *args) for name in ("forward", "backward")]
        assert_same(got, [want, torch.autograd.grad(want, t, t)[0]])
        assert not any(each.requires_grad for each in got)


def test_two_derivatives_and_those_of_learned_angles(device):
    t, freqs, bounds = small_case(device)
    for form, (x, *args) in zip([rope.FusedRoPEFunc.apply, *FORMS[1:]], arguments(t, freqs, bounds)):
        assert gradgradcheck(lambda x: form(x, *args), x, fast_mode=True)  # noqa: B023
    assert gradcheck(lambda t, freqs: every_form(t, freqs, bounds), (t, freqs.requires_grad_()), fast_mode=True)


def test_a_subclass_rotates_or_refuses_learned_angles(device):
    t, freqs, bounds = small_case(device)
    subclass, angles = type("Subclass", (rope.FusedRoPETHDFunc,), {}), freqs[:, 0]
    check(lambda t: subclass.apply(t, bounds, freqs), t[:, 0], lambda t: reference(t, angles.cos(), angles.sin()))
    with pytest.raises(RuntimeError, match="angles no gradient"):
        subclass.apply(t[:, 0], bounds, freqs.requires_grad_())


@pytest.mark.parametrize("heads_dim", [1, 2])
@pytest.mark.parametrize("table_shape", [(5, 8), (1, 5, 8), (2, 5, 16)], ids=str)
def test_queries_and_keys_in_torchs_conventions(device, heads_dim, table_shape):
    query, key = (torch.randn(2, 5, heads, 16, device=device).transpose(2, heads_dim) for heads in (6, 1))
    cos, sin = torch.randn(2, *table_shape, device=device)
    wide = [each.view(-1, *table_shape[-2:]).unsqueeze(heads_dim) for each in (cos, sin)]
    for index, call in enumerate([lambda t: (t, key), lambda t: (query, t)]):
        got, _ = check(
            lambda t: functional.rotary(call(t), cos, sin, heads_dim=heads_dim)[index],  # noqa: B023
            (query, key)[index],
            lambda t: reference(t, *wide),
        )
        assert got.transpose(2, heads_dim).is_contiguous()
    with pytest.raises(RuntimeError, match="may differ only in their number of heads"):
        functional.rotary((query, key.half()), cos, sin, heads_dim=heads_dim)


@needs_torch(2, 4)
def test_compiles_in_one_graph(device):
    torch._dynamo.reset()
    case = small_case(device)
    got, want = torch.compile(every_form, backend="aot_eager", fullgraph=True)(*case), every_form(*case)
    grads = [torch.randn_like(each) for each in want]
    torch.testing.assert_close(got, want, check_stride=True)
    torch.testing.assert_close(torch.autograd.grad(got, case[0], grads), torch.autograd.grad(want, case[0], grads))


def test_amp_and_autocast_change_nothing(device):
    t, freqs, bounds = small_case(device)
    case = t.detach().half(), freqs.float(), bounds
    want = every_form(*case)
    with torch.autocast(device.type, dtype=BF16):
        assert_same(every_form(*case), want)
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(every_form(*case), want)


def test_empty(device):
    t, freqs = torch.zeros(0, 2, 1, 4, device=device, requires_grad=True), torch.zeros(0, 1, 1, 4, device=device)
    packed = rope.fused_apply_rotary_pos_emb_thd(t[:, 0], torch.tensor([0], device=device), freqs)
    (rope.fused_apply_rotary_pos_emb(t, freqs).sum() + packed.sum()).backward()
    assert t.grad.shape == t.shape
    t = torch.randn(2, 1, 1, 4, device=device)
    assert_same(rope.fused_apply_rotary_pos_emb(t, t[..., :0]), t)


T, FREQS, TABLE = torch.zeros(2, 3, 1, 8), torch.zeros(2, 1, 1, 8), torch.zeros(1, 3, 1, 4)


@pytest.mark.parametrize(
    "error, word, call",
    [
        (RuntimeError, "t must have shape", lambda: ext.forward(T[0], FREQS, False)),
        (RuntimeError, "t must be float", lambda: ext.forward(T.long(), FREQS, False)),
        (RuntimeError, "freqs must have shape", lambda: ext.forward(T, FREQS[:1], False)),
        (RuntimeError, "freqs must have shape", lambda: ext.forward(T, FREQS[..., :3], False)),
        (RuntimeError, "freqs must have shape", lambda: ext.forward(T[..., :4], FREQS, False)),
        (RuntimeError, "freqs must have shape", lambda: ext.forward(T, T, False)),
        (RuntimeError, "freqs is on", lambda: ext.forward(T, FREQS.to("meta"), False)),
        (RuntimeError, "cos and sin", lambda: ext.forward_cached(T, FREQS, FREQS.half(), False)),
        (RuntimeError, "cu_seqlens must be", lambda: ext.forward_thd(T[0], torch.zeros(2), FREQS)),
        (RuntimeError, "decrease", lambda: ext.forward_thd(T[0], torch.tensor([0, 2, 1]), FREQS)),
        (RuntimeError, "cos_w", lambda: ext.forward_2d(T[:, None], TABLE, TABLE, TABLE[:, :2], TABLE[:, :2])),
        (RuntimeError, "img_h, img_w", lambda: ext.forward_2d(T, *[TABLE] * 4)),
        (AssertionError, "2 by 2", lambda: rope.fused_apply_rotary_pos_emb_2d(T, 2, 2, *[TABLE] * 4)),
    ],
)
def test_bad_input(error, word, call):
    with pytest.raises(error, match=word):
        call()
