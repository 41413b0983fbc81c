"""`apogee.patch`: one file for each kind of module that it speeds up."""

from __future__ import annotations

from typing import Any, Iterable

from torch import jit, nn

from apogee._patch import attention, binding, head, mlp, norm, probing, readers
from apogee._patch.report import Report


def patch(model: nn.Module, *, head: nn.Module | None = None, skip: Iterable[str] = ()) -> Report:
    """Speed up a model in place: its norms, its gated MLPs, its rotary embedding, and its head with the loss.

    Each candidate runs beside its replacement on small inputs, and is left alone if their values or gradients differ.
    Only this instance changes. Its parameters, state-dict keys, hooks and classes stay as they were, and its results
    agree to rounding. Under `torch.compile` the modules run their own code again, which the compiler fuses.

    Args:
        head: the `nn.Linear` whose output goes to `cross_entropy`. By default it is `model.get_output_embeddings()`.
        skip: the qualified names of modules to leave alone, with all inside them.

    Returns:
        A report that prints as a table. `applied` lists the qualified names of the modules that this call changed,
        and `skipped` maps the name of each other candidate to the reason.

    Example:
        >>> patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))).applied
        ['1']
    """
    modules = _modules_of(model)
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for name in set(skipped) - set(modules):
        raise ValueError(f"skip names {name!r}, which is not a module of this model.")
    if head is not None and not any(head is module for module in modules.values()):
        raise ValueError("head must be one of the model's modules, such as model.lm_head.")
    left_alone = {id(module) for name in skipped for module in modules[name].modules()}
    report, found = Report(), _examine(modules, _heads_of(model) if head is None else [head])
    for name, (kind, verdict) in found.items():
        reason = "you asked for that" if id(modules[name]) in left_alone else binding.obstacle(modules[name])
        report.add(name, kind, reason or (verdict if isinstance(verdict, str) else None))
    norms = [modules[name] for name in report.applied if found[name][0] == norm.KIND]
    only_multiplied = readers.only_multiplied(model, norms, report.notes) if norms else set()
    for name in report.applied:
        function, settings = found[name][1]
        narrows = id(modules[name]) in only_multiplied
        binding.bind(modules[name], function, settings._replace(narrows=True) if narrows else settings)
    return report


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch`. Returns the qualified names of the modules that had been changed.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(4))
        >>> patch(model).applied, unpatch(model), unpatch(model)
        (['0'], ['0'], [])
    """
    return [name for name, module in _modules_of(model).items() if binding.unbind(module)]


def _modules_of(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    return dict(model.named_modules())


def _heads_of(model: Any) -> list[Any]:
    """Through wrappers such as DDP, which do not pass the question on."""
    return [each.get_output_embeddings() for each in model.modules() if hasattr(type(each), "get_output_embeddings")]


def _examine(modules: dict[str, nn.Module], heads: list[Any]) -> dict[str, tuple[str, Any]]:
    """For each candidate its kind, and either its replacement with the settings for it, or why it has none."""
    found: dict[str, tuple[str, Any]] = {}
    with probing.leaving_no_trace():
        for name, module in modules.items():
            if isinstance(module, jit.ScriptModule):
                found[name] = ("script", binding.obstacle(module))
                continue
            for kind in [head] if any(module is each for each in heads) else [attention, norm, mlp]:
                if kind.is_candidate(module):
                    found[name] = (kind.KIND, probing.verdict_of(kind.examine, module))
                    break
    return found
