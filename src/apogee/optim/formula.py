"""An optimizer from one formula."""

from __future__ import annotations

import functools
import inspect
import itertools
import linecache
import traceback
from typing import Any, Callable, Mapping, NamedTuple

import torch

from apogee._multi_tensor.graph import Level, Source
from apogee._multi_tensor.update import Update, checked_results
from apogee._multi_tensor.values import FormulaError, Graph, Value
from apogee._runtime.tensors import Scalar
from apogee.optim._base import FusedOptimizer
from apogee.optim._groups import COUNT_KEY, MASTER_KEY, Group, Params, check_options, is_number

_OPTIONS = ("params", "max_grad_norm", "master_weights", "state_dtype", "capturable")
_MOST_SWITCHES = 8  # whose every combination is tried at construction; beyond them, those in use
_MOST_STATES = 32  # the kernel keeps all in registers
_MOST_OPERATIONS = 2000


class _Formula(NamedTuple):
    """A user's function. Calling it says where in their code a refusal comes from."""

    function: Callable[..., Any]
    keys: tuple[str, ...]
    names: tuple[str, ...]  # of the hyperparameters
    takes_step: bool

    def __call__(self, param: Value, *operands: Value, **hyperparameters: Any) -> list[Value]:
        try:
            results = checked_results(self.function(param, *operands, **hyperparameters), len(self.keys))
            values = [Value(param.graph, param.graph.number(result)) for result in results]
            if max(value.node.number for value in values) > _MOST_OPERATIONS:
                raise FormulaError(f"it has over {_MOST_OPERATIONS} operations")
        except (TypeError, AttributeError) as error:  # torch and Python refuse our stand-ins with these
            raise FormulaError(
                f"{self.function.__qualname__} is not a formula: {error}.{self._place(error)}"
            ) from error
        return values

    def _place(self, error: Exception) -> str:
        code = self.function.__code__
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        line = [code.co_firstlineno, *(line for path, line in frames if path == code.co_filename)][-1]
        return f'\n  File "{code.co_filename}", line {line}\n    {linecache.getline(code.co_filename, line).strip()}'

    def try_out(self, hyperparameters: Mapping[str, Any]) -> None:
        graph, numbers = Graph(), itertools.count()

        def stand_in(value: Any) -> Any:
            if isinstance(value, (tuple, list)):
                return tuple(map(stand_in, value))
            if value is None or isinstance(value, bool):
                return value
            return Value(graph, graph.node(Source.NUMBER, (), next(numbers), Level.HOST))

        tensors = [Value(graph, graph.node(Source.LOAD, (), each, Level.ELEMENT)) for each in range(2 + len(self.keys))]
        given = {**hyperparameters, **({"step": 1} if self.takes_step else {})}
        self(*tensors, **{name: stand_in(value) for name, value in given.items()})


@functools.lru_cache(maxsize=256)
def _read(function: Callable[..., Any]) -> _Formula:
    parameters, name = list(inspect.signature(function).parameters.values()), function.__qualname__
    tensors = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    has_defaults = any(each.default is not each.empty for each in parameters[: len(tensors)])
    if not 2 <= len(tensors) <= 2 + _MOST_STATES or len(tensors) + len(keywords) < len(parameters) or has_defaults:
        raise FormulaError(
            f"{name} must take (param, grad, <up to {_MOST_STATES} states>, *, <hyperparameters>), each by its name."
        )
    taken = [*({COUNT_KEY, MASTER_KEY} & set(tensors[2:])), *(each for each in keywords if each in _OPTIONS)]
    if taken:
        raise FormulaError(f"{name} has an argument {taken[0]!r}, which means something else to the optimizer.")
    return _Formula(
        function, tuple(tensors[2:]), tuple(each for each in keywords if each != "step"), "step" in keywords
    )


class FormulaOptimizer(FusedOptimizer):
    """Subclass this with a static method `update`, and get a fused optimizer.

    The arguments of `update` after `param` and `grad` are the state, which starts at zero. It returns the new
    parameter and state. Keyword-only arguments are the groups' hyperparameters: numbers, tuples of them, and bools.
    One called `step` gets the parameter's own count, from 1. A formula works element by element and branches only on
    bools. Anything else raises `FormulaError` at construction.

    `apogee.optim.Adam` describes the dtypes of the state, and `max_grad_norm`, `master_weights` and `state_dtype`.
    With `capturable`, the counts and `lr` are on the device, for CUDA graphs and GradScaler.

    Example:
        >>> class Signum(FormulaOptimizer):
        ...     @staticmethod
        ...     def update(param, grad, mean, *, lr=1e-3, beta=0.9):
        ...         mean = beta * mean + (1 - beta) * grad
        ...         return param - lr * mean.sign(), mean
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> Signum([weight], lr=0.5).step()
        >>> weight.tolist()
        [0.5, 1.5]
    """

    update: Callable[..., Any]

    def __init__(
        self,
        params: Params,
        lr: Scalar | None = None,
        *,
        max_grad_norm: Scalar | None = None,
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
        capturable: bool = False,
        **hyperparameters: Any,
    ) -> None:
        name = type(self).__name__
        if not isinstance(inspect.getattr_static(self, "update", None), staticmethod):
            raise FormulaError(f"{name} needs a method `update` that is marked @staticmethod.")
        formula = _read(self.update)
        given = hyperparameters if lr is None else {"lr": lr, **hyperparameters}
        for unknown in given.keys() - set(formula.names):
            raise TypeError(f"{name} has no hyperparameter {unknown!r}. It has: {', '.join(formula.names)}.")
        known = {**(formula.function.__kwdefaults__ or {}), **given}
        defaults = {each: known[each] for each in formula.names if each in known}
        self.capturable = capturable
        super().__init__(params, {**defaults, **self._take_options(max_grad_norm, master_weights, state_dtype)})

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return _read(self.update).keys

    def _rule(self, group: Group) -> tuple[Update, dict[str, Any]]:
        formula = _read(self.update)
        return Update(formula, formula.takes_step), {name: group[name] for name in formula.names}

    def _maximizes(self, group: Group) -> bool:
        return "maximize" not in _read(self.update).names and super()._maximizes(group)

    def _check_group(self, name: str, group: Group, error: type[Exception] = TypeError) -> None:
        check_options(name, group, error)
        for key in _read(self.update).names:
            if key not in group:
                raise error(f"{name} has no {key!r}, and {type(self).__name__}.update has no default for it.")
            value = group[key]
            if not all(x is None or is_number(x) for x in (value if isinstance(value, (tuple, list)) else [value])):
                raise error(f"{name}[{key!r}] is {value!r}; it takes a number, a tuple of numbers or a bool.")

    def _try_group(self, group: Group) -> None:
        formula, settings = _read(self.update), self._rule(group)[1]
        formula.try_out(settings)
        switches = [name for name, value in settings.items() if isinstance(value, bool)][:_MOST_SWITCHES]
        for choice in itertools.product((False, True), repeat=len(switches)) if len(self.param_groups) == 1 else ():
            try:
                formula.try_out({**settings, **dict(zip(switches, choice))})
            except (ValueError, AssertionError, NotImplementedError):  # the formula's own refusal of this choice
                continue

    def _adapt_group(self, name: str, group: Group, theirs: Group, saved: Mapping[str, Any]) -> None:
        for key in ("betas", "momentum", "eps"):
            if key in theirs and key not in self.param_groups[0]:
                raise ValueError(f"{name} has {key!r}, so it is another kind of optimizer's.")
