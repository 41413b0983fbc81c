"""Every list-updating function of amp_C, as data: its lists, its arguments and its float64 formula."""

from typing import Callable, NamedTuple

import torch

import amp_C
from support import formulas
from support.compare import F32, F64, assert_rounded, exact

BETAS = (0.9, 0.99)
MOMENTS = dict(betas=BETAS, eps=1e-3, step=3, decay=0.1)


class Case(NamedTuple):
    function: str
    lists: str  # a letter for each: x may be any number, v is positive, o is an output
    args: Callable  # (make a tensor on the device, number of rows) -> the arguments after the lists
    formula: Callable  # (row index, the row in float64) -> the row afterwards

    def call(self, flag, lists):
        def tensor(value, dtype=None):
            wide = any(t.dtype is F64 for tensors in lists for t in tensors)
            return torch.tensor(value, dtype=dtype or (F64 if wide else F32), device=flag.device)

        return getattr(amp_C, "multi_tensor_" + self.function)(65536, flag, lists, *self.args(tensor, len(lists[0])))


def _adam(mode, bias_correction):
    options = dict(MOMENTS, decoupled=mode == 1, bias_correction=bias_correction)
    return Case(
        "adam", "xxxv",
        lambda t, n: (0.1, *BETAS, 1e-3, 3, mode, bias_correction, 0.1),
        lambda i, g, *rest: (g, *formulas.adam(g, *rest, 0.1, **options)),
    )  # fmt: skip


def _capturable_args(t, n):
    return (t(0.125), *BETAS, 1e-3, t([3], torch.int32), 1, 1, 0.1, t([0.25]))


def _master_formula(i, g, p, m, v, master):
    master, m, v = formulas.adam(g / 4, master, m, v, 0.125, decoupled=True, **MOMENTS)
    return g / 4, master, m, v, master


def _sgd(lists, momentum=0.9, dampening=0.0, first=False, nesterov=False, decay_after=False):
    def formula(i, g, p, b, *copy):
        p, b = formulas.sgd(g / 2, p, b, 0.1, momentum, dampening, 0.1, first, nesterov, decay_after)
        return (g, p, b, p)[: len(lists)]

    return Case("sgd", lists, lambda t, n: (0.1, momentum, dampening, 0.1, nesterov, first, decay_after, 0.5), formula)


def _adagrad(mode):
    return Case(
        "adagrad", "xxv",
        lambda t, n: (0.1, 1e-3, mode, 0.1),
        lambda i, g, *rest: (g, *formulas.adagrad(g, *rest, 0.1, 1e-3, 0.1, mode == 1)),
    )  # fmt: skip


def _novograd(mode, norm_type):
    def formula(i, g, p, m):
        norm = torch.tensor(i + 1.0, dtype=F64)
        return (g, *formulas.novograd(g, p, m, norm, 0.1, decoupled=mode == 1, maximum=norm_type == 0, **MOMENTS)[:2])

    return Case(
        "novograd", "xxx",
        lambda t, n: (t([i + 1.0 for i in range(n)]), 0.1, *BETAS, 1e-3, 3, 1, 0.1, 1, mode, norm_type),
        formula,
    )  # fmt: skip


def _lamb(mode=1, decay=0.1, averaging=1, max_norm=2.0, nvlamb=False):
    options = dict(MOMENTS, decay=decay, decoupled=mode == 1, averaging=averaging, always_adapt=nvlamb)
    divisor = 8 / max_norm if 0 < max_norm < 8 else 1
    return Case(
        "lamb", "xxxv",
        lambda t, n: (0.1, *BETAS, 1e-3, 3, 1, decay, averaging, mode, t([8.0]), max_norm, nvlamb),
        lambda i, g, *rest: (g, *formulas.lamb(g / divisor, *rest, 0.1, **options)),
    )  # fmt: skip


def _lamb_mp(lists):
    def args(t, n):
        step = t([3], torch.int32)
        return (t(0.125), *BETAS, 1e-3, step, 1, 0.1, 1, 1, t([8.0]), t([4.0]), False, t([0.0]), t([0.5]))

    def formula(i, g, p, m, v, *copy):
        p, m, v = formulas.lamb(g / 4, p, m, v, 0.125, decoupled=True, **MOMENTS)
        return (g, p, m, v, p)[: len(lists)]

    return Case("lamb_mp", lists, args, formula)


def _stage1_formula(i, g, p, m, v, u):
    u, m, v = formulas.adam_direction(g / 4, p, m, v, decoupled=True, **dict(MOMENTS, decay=i / 8))
    return g, p, m, v, u


CASES = {
    "scale": Case("scale", "xo", lambda t, n: (0.37,), lambda i, x, o: (x, x * 0.37)),
    "scale_by_tensor": Case("scale", "xo", lambda t, n: (t([0.375]),), lambda i, x, o: (x, x * 0.375)),
    "axpby": Case("axpby", "xxo", lambda t, n: (0.3, -2, -1), lambda i, x, y, o: (x, y, 0.3 * x - 2 * y)),
    "l2norm_scale": Case("l2norm_scale", "xo", lambda t, n: (0.37, True), lambda i, x, o: (x, x * 0.37)),
    "adamw": _adam(1, 1),
    "adam_l2_uncorrected": _adam(0, 0),
    "adam_capturable": Case(
        "adam_capturable", "xxxv", _capturable_args,
        lambda i, g, *rest: (g / 4, *formulas.adam(g / 4, *rest, 0.125, decoupled=True, **MOMENTS)),
    ),
    "adam_master": Case("adam_capturable_master", "xoxvx", _capturable_args, _master_formula),
    "sgd": _sgd("xxx", dampening=0.25),
    "sgd_first_run": _sgd("xxx", dampening=0.25, first=True),
    "sgd_no_momentum": _sgd("xxx", momentum=0.0),
    "sgd_nesterov_with_copy": _sgd("xxxo", nesterov=True, decay_after=True),
    "adagrad": _adagrad(0),
    "adagrad_decoupled": _adagrad(1),
    "novograd": _novograd(1, 2),
    "novograd_max_inside": _novograd(0, 0),
    "lamb": _lamb(),
    "lamb_l2_unclipped": _lamb(mode=0, averaging=0, max_norm=0.0),
    "lamb_no_decay": _lamb(decay=0.0, max_norm=16.0),
    "lamb_nv": _lamb(decay=0.0, nvlamb=True),
    "lamb_mp": _lamb_mp("xxxv"),
    "lamb_mp_with_copy": _lamb_mp("xxxvo"),
    "lamb_stage1": Case(
        "lamb_stage1_cuda", "xxxvo",
        lambda t, n: (t([i / 8 for i in range(n)]), 2, *BETAS, 1e-3, t([8.0]), 2.0), _stage1_formula,
    ),
    "lamb_stage2": Case(
        "lamb_stage2_cuda", "xx",
        lambda t, n: (t([float(i) for i in range(n)]), t([4.0] * n), 0.1, 0.1),
        lambda i, p, u: (p - 0.1 * (i / 4 if i else 1) * u, u),
    ),
}  # fmt: skip


def draw(kind, shape):
    if kind == "o":
        return torch.full(shape, float("nan"), dtype=F64)
    return torch.rand(shape, dtype=F64) + 0.5 if kind == "v" else torch.randn(shape, dtype=F64)


def make_lists(case, shapes, dtypes, device):
    """`dtypes` has one for each list, or is one for all."""
    dtypes = dtypes if isinstance(dtypes, (list, tuple)) else [dtypes] * len(case.lists)
    return [[draw(kind, shape).to(device, dtype) for shape in shapes] for kind, dtype in zip(case.lists, dtypes)]


def make_flag(device, value=0):
    return torch.tensor([value], dtype=torch.int32, device=device)


def check(case, lists, device):
    """Run the case, and compare every tensor of every list with the formula."""
    rows = list(zip(*lists))
    wanted = [case.formula(index, *map(exact, row)) for index, row in enumerate(rows)]
    flag = make_flag(device)
    case.call(flag, lists)
    assert flag.item() == 0
    for row, wanted_row in zip(rows, wanted):
        arithmetic = F64 if any(tensor.dtype is F64 for tensor in row) else F32
        for column, (tensor, want) in enumerate(zip(row, wanted_row)):
            if case.function == "sgd" and row[1].dtype is torch.float16 and column in (1, 3):
                assert_rounded(tensor, want, torch.float16, operations=0.5)  # its step is rounded on its own
            else:
                assert_rounded(tensor, want, arithmetic)
