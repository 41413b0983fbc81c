"""gradcheck and gradgradcheck: their arguments, and the order of the checks."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import is_expanded
from apogee.testing import _dense, _fast
from apogee.testing import _side_checks as side_checks
from apogee.testing import _tensors as tensors
from apogee.testing._judge import Case, Settings
from apogee.testing._report import GradcheckError
from apogee.testing._sparse import in_terms_of_values
from apogee.testing._subject import Function, in_double, left_as_found


def _settings(eps: float | None, atol: float | None, rtol: float | None, nondet_tol: float) -> Settings:
    if eps is not None and not 0 < eps < float("inf"):
        raise ValueError(f"eps must be positive, not {eps}.")
    for name, value in (("atol", atol), ("rtol", rtol), ("nondet_tol", nondet_tol)):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value}.")
    return Settings(eps, atol or 0.0, rtol or 0.0, nondet_tol)


def _variables(args: Sequence[Any], kind: str) -> dict[str, Tensor]:
    """The tensors that require a gradient, each once, by name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for position, tensor in tensors.named_tensors(args):
        name = f"{kind} {position}"
        if not tensor.requires_grad:
            continue
        if tensor.layout is not torch.strided:
            raise NotImplementedError(
                f"{name} has layout {tensor.layout}. Pass its values as a dense tensor, and build it in the function."
            )
        if is_expanded(tensor):
            raise RuntimeError(f"{name} has a dimension with stride 0, so no entry can move alone. Call .contiguous().")
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def _input_variables(args: Sequence[Any]) -> dict[str, Tensor]:
    variables = _variables(args, "input")
    if not variables:
        raise ValueError("gradcheck needs at least one input tensor to require gradient, but none has requires_grad.")
    return variables


def _function(func: Callable[..., Any], args: Sequence[Any], variables: dict[str, Tensor], every: bool) -> Function:
    function = Function(func, args, list(variables.values()), every)
    if not every and any(output.layout is not torch.strided for output in function.outputs):
        raise ValueError("Sparse and MKLDNN outputs cannot be checked. Call to_dense() on them in the function.")
    return function


def _run(
    title: str,
    function: Function,
    names: tuple[list[str], list[str]],
    settings: Settings,
    *,
    reverse: bool,
    forward: bool,
    fast: bool,
    undefined: bool,
    batched: bool,
    batched_forward: bool,
    raise_exception: bool,
) -> bool:
    if not function.outputs:
        return True
    if not fast:
        _dense.require_room(function)
    case = Case(function, in_double(function), *names, settings, title)
    check = _fast.check if fast else _dense.check
    try:
        if reverse:
            check(case, False)
            side_checks.zero_gradients(case, undefined)
        if forward:
            check(case, True)
            if undefined:
                side_checks.undefined_tangents(case)
        if batched:
            side_checks.batched_gradients(case)
        if batched_forward:
            side_checks.batched_tangents(case)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)  # torch's class for contradictory options


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
    check_sparse_nnz: bool | None = None,
) -> bool:
    """Compare the derivatives of `func` at `inputs` with finite differences whose error is estimated.

    Unlike in torch's check, rounding noise passes and a small mistake fails, in float32 and 16 bits too.

    The arguments are those of `torch.autograd.gradcheck`. `eps` is the first step tried, and `atol` and `rtol` widen
    the allowance that follows from the dtype. `check_grad_dtypes` has nothing to add, since autograd casts each
    gradient to its input's dtype. `check_sparse_nnz` is old torch's name for `masked`.

    Returns True, or else raises `GradcheckError`; with `raise_exception=False` it returns False instead.

    Example:
        >>> x = torch.linspace(-1, 2, 4, requires_grad=True)
        >>> gradcheck(torch.sin, x), gradcheck(lambda x: x * x.detach(), x, raise_exception=False)
        (True, False)
    """
    _require(check_forward_ad or check_backward_ad, "check_forward_ad or check_backward_ad must be True.")
    _require(check_backward_ad or not check_batched_grad, "check_batched_grad needs check_backward_ad=True.")
    _require(check_forward_ad or not check_batched_forward_grad, "check_batched_forward_grad needs check_forward_ad.")
    settings = _settings(eps, atol, rtol, nondet_tol)
    func, args = in_terms_of_values(func, tensors.as_tuple(inputs), bool(masked or check_sparse_nnz))
    variables = _input_variables(args)
    with left_as_found(args), torch.enable_grad():
        function = _function(func, args, variables, False)
        return _run(
            "gradcheck",
            function,
            (list(variables), [f"output {position}" for position in function.chosen]),
            settings,
            reverse=check_backward_ad,
            forward=check_forward_ad,
            fast=fast_mode,
            undefined=check_undefined_grad,
            batched=check_batched_grad,
            batched_forward=check_batched_forward_grad,
            raise_exception=raise_exception,
        )


def _tracked(results: Any) -> list[Tensor]:
    return [each for each in tensors.as_tuple(results) if isinstance(each, Tensor) and each.requires_grad]


def _random_cotangents(outputs: Sequence[Tensor], strided: bool) -> tuple[Tensor, ...]:
    cotangents = []
    for position, output in enumerate(outputs):
        draw = tensors.random_source(output.device, 5 + position)
        cotangent = tensors.from_reals(draw(tensors.real_count(output)), output)
        if strided:
            cotangent = torch.stack([cotangent, torch.full_like(cotangent, float("nan"))], -1)[..., 0]
        cotangents.append(cotangent.detach().requires_grad_())
    return tuple(cotangents)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """`gradcheck` of the gradients of `func`, as functions of `inputs` and `grad_outputs`.

    The arguments are those of `torch.autograd.gradgradcheck`. `grad_outputs` are random unless they are given.
    Unlike torch's, it also checks a gradient that has no graph, whose derivative counts as zero.

    Example:
        >>> gradgradcheck(torch.tanh, torch.linspace(-1, 2, 4, requires_grad=True))
        True
    """
    _require(check_fwd_over_rev or check_rev_over_rev, "check_fwd_over_rev or check_rev_over_rev must be True.")
    _require(check_rev_over_rev or not check_batched_grad, "check_batched_grad needs check_rev_over_rev=True.")
    settings = _settings(eps, atol, rtol, nondet_tol)
    func, args = in_terms_of_values(func, tensors.as_tuple(inputs), masked)
    primals = _input_variables(args)

    def gradients(args: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tensor | None]:
        named = {f"input {position}": tensor for position, tensor in tensors.named_tensors(args)}
        leaves = [named[name].requires_grad_() for name in primals]  # forward mode passes them detached
        outputs = _tracked(func(*args))
        if len(outputs) != len(cotangents):
            raise ValueError(f"{len(outputs)} outputs require a gradient, but grad_outputs has {len(cotangents)}.")
        return torch.autograd.grad(outputs, leaves, cotangents, create_graph=True, allow_unused=True)

    with left_as_found((args, grad_outputs)), torch.enable_grad():
        if grad_outputs is None:
            grad_outputs = _random_cotangents(_tracked(func(*args)), gen_non_contig_grad_outputs)
        cotangents = tensors.as_tuple(grad_outputs)
        if not cotangents:
            raise ValueError("gradgradcheck needs an output that requires a gradient, but the function gave none.")
        variables = dict(primals)
        for name, cotangent in _variables(cotangents, "grad_output").items():
            if all(cotangent is not primal for primal in primals.values()):
                variables[name] = cotangent
        # A gradient with no graph is checked too: its derivative counts as zero wherever it is used.
        function = _function(gradients, (args, cotangents), variables, True)
        return _run(
            "gradgradcheck",
            function,
            (list(variables), [f"gradient of {list(primals)[position]}" for position in function.chosen]),
            settings,
            reverse=check_rev_over_rev,
            forward=check_fwd_over_rev,
            fast=fast_mode,
            undefined=check_undefined_grad,
            batched=check_batched_grad,
            batched_forward=False,
            raise_exception=raise_exception,
        )
