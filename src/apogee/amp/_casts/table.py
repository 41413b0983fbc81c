"""Which function follows which rule. Clients edit the lists; names that this torch lacks are passed over."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

from apogee._runtime.versions import TORCH


class Overrides(NamedTuple):
    owner: Any
    to_half: list[str]
    to_float: list[str]
    promote: list[str]
    promote_sequence: list[str]
    banned: list[tuple[str, str]]


def _names(*rows: str) -> list[str]:
    return " ".join(rows).split()


def _methods(names: list[str], operators: str) -> list[str]:
    candidates = names + [f"__{operator}__" for operator in operators.split()]
    return [name for name in candidates if hasattr(torch.Tensor, name)]


_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc"
_COMPARISONS = "eq ge gt le lt ne"
_ARITHMETIC = "add radd sub rsub mul rmul div rdiv truediv rtruediv"
_AUGMENTED = "iadd isub imul idiv itruediv"
_LOSSES = _names(
    "poisson_nll cosine_embedding hinge_embedding l1 mse margin_ranking multilabel_margin multilabel_soft_margin",
    "multi_margin nll smooth_l1 soft_margin triplet_margin ctc huber gaussian_nll triplet_margin_with_distance",
)
_BCE_MESSAGE = (
    "amp does not work out-of-the-box with `F.binary_cross_entropy` or `torch.nn.BCELoss`: their gradients do not fit "
    "in 16 bits. Drop the sigmoid and use `F.binary_cross_entropy_with_logits` or `torch.nn.BCEWithLogitsLoss`, or "
    "call `amp.register_float_function(torch, 'sigmoid')`. To compute the loss in float32 from 16-bit probabilities "
    "all the same, pass `allow_banned=True`."
)
# Beyond Apex's lists: other spellings of its float32 functions, and those without 16-bit kernels.
_ALSO_WIDENED = _names(
    "square exp2 ldexp nansum std_mean var_mean cov corrcoef trace trapz trapezoid cumulative_trapezoid frobenius_norm",
    "nuclear_norm cosine_similarity pairwise_distance cdist pdist quantile nanquantile histc histogram histogramdd",
    "stft istft polar complex view_as_complex view_as_complex_copy angle igamma igammac",
    "poisson binomial _standard_gamma _sample_dirichlet",
    "cholesky cholesky_inverse cholesky_solve det logdet slogdet inverse pinverse geqrf orgqr ormqr qr svd eig symeig",
    "lu lu_solve lu_unpack solve lstsq triangular_solve matrix_exp matrix_power matrix_rank vander",
    "spmm dsmm smm hspmm hsmm sspaddmm saddmm",
)
_OTHER_ARITHMETIC = "sub subtract multiply divide true_divide not_equal greater greater_equal less less_equal"
_ALSO_PROMOTED = _names(  # most refuse a mix
    "einsum tensordot inner vdot chain_matmul lerp heaviside allclose isclose meshgrid cartesian_prod",
    "index_add index_copy index_put index_reduce put scatter scatter_add scatter_reduce masked_scatter",
    "layer_norm group_norm grid_sampler grid_sampler_2d grid_sampler_3d embedding_bag",
    _OTHER_ARITHMETIC,
    "" if TORCH >= (2, 0) else "where searchsorted bucketize",
)

FUNCTIONAL = Overrides(
    torch.nn.functional,
    to_half=_names(_CONVOLUTIONS, "linear prelu scaled_dot_product_attention"),
    to_float=_names(
        "interpolate grid_sample softplus softmin log_softmax softmax gelu layer_norm group_norm rms_norm",
        "local_response_norm normalize cosine_similarity cross_entropy kl_div binary_cross_entropy_with_logits",
        "pairwise_distance pdist linear_cross_entropy",
        *(loss + "_loss" for loss in _LOSSES),
    ),
    promote=["bilinear"],
    promote_sequence=[],
    banned=[("binary_cross_entropy", _BCE_MESSAGE)],
)
TORCH_FUNCTIONS = Overrides(
    torch,
    to_half=_names(_CONVOLUTIONS, "prelu addmm addmv addr matmul mm mv addbmm baddbmm bmm"),
    to_float=_names(
        "acos arccos asin arcsin cosh erfinv exp expm1 log log10 log2 reciprocal rsqrt sinh tan pow",
        "cumprod cumsum dist norm prod std sum var renorm",
        *_ALSO_WIDENED,
    ),
    promote=_names("addcdiv addcmul atan2 arctan2 cross bilinear dot add div mul equal", _COMPARISONS, *_ALSO_PROMOTED),
    promote_sequence=["cat", "stack"],
    banned=[],
)
TENSOR_METHODS = Overrides(
    torch.Tensor,
    to_half=_methods(TORCH_FUNCTIONS.to_half, "matmul"),
    to_float=_methods([*TORCH_FUNCTIONS.to_float, "cpu"], "pow rpow ipow"),
    promote=_methods(TORCH_FUNCTIONS.promote, f"{_ARITHMETIC} {_AUGMENTED} {_COMPARISONS}"),
    promote_sequence=[],
    banned=[],
)


def _whole_module(module: Any, promote: str = "", untouched: str = "") -> Overrides:
    """Float32 for all its operators, those of later torches included."""
    names = [name for name, value in vars(module).items() if inspect.isbuiltin(value) and not name.startswith("_")]
    return Overrides(module, [], sorted(set(names) - {*_names(promote, untouched)}), _names(promote), [], [])


TABLE = (
    FUNCTIONAL,
    TORCH_FUNCTIONS,
    TENSOR_METHODS,
    _whole_module(torch.linalg, promote="matmul multi_dot vecdot cross", untouched="diagonal"),
    _whole_module(torch.fft, untouched="fftshift ifftshift fftfreq rfftfreq"),
    _whole_module(torch.special),
    Overrides(torch.sparse, [], _names("mm addmm sampled_addmm spsolve softmax log_softmax sum"), [], [], []),
)

RUN_IN_PLACE = set(_ALSO_WIDENED)  # the in-place forms of the other float32 functions are refused, as in Apex
TAKE_SPARSE = set(_names("mm matmul __matmul__ addmm mv addmv bmm"))
ITERATIVE = _names("lobpcg svd_lowrank pca_lowrank")  # under `torch`; their products must stay float32
NORMS_WITH_STATISTICS = _names("batch_norm instance_norm")  # under `torch`

RECURRENT_LAYERS = _names("rnn_tanh rnn_relu gru lstm")
RECURRENT_CELLS = [name + "_cell" for name in RECURRENT_LAYERS]

# What torch does unaided, so that a wrapper can be cheaper or absent.
OPERATORS_THAT_PROMOTE = {f"__{name}__" for name in _names(_ARITHMETIC, _COMPARISONS)}
AUGMENTED_OPERATORS = {f"__{name}__" for name in _names(_AUGMENTED)}
MIXES_IN_PLACE = set(_names("addcdiv addcmul atan2 arctan2 add div mul", _COMPARISONS, _OTHER_ARITHMETIC))
PROMOTES_SEQUENCES = {"cat", "stack"}
WIDENS_AS_IT_READS = {"softmax", "log_softmax", "sum"}
