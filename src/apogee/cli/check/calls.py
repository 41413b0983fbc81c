"""The calls that import a module, or ask for a distribution, by a name in a string."""

from __future__ import annotations

import ast
import importlib.util

from apogee.cli.check import requirements
from apogee.cli.check.syntax import argument, text, texts
from apogee.cli.check.verdicts import Name

# function: the position and keyword of the names that it takes from the module
_IMPORTS: dict[str, tuple[int, str] | None] = {
    "import_module": None,
    "__import__": (3, "fromlist"),
    "find_spec": None,
    "importorskip": None,
    "optional_import": (3, "name"),  # MONAI's
    "safe_import": None,  # NeMo's and Megatron's
    "safe_import_from": (1, "symbol"),
}
NEVER_RAISE = frozenset(_IMPORTS) - {"import_module", "__import__"}
# function: what it raises when the distribution is not installed
METADATA_ERRORS = {
    **dict.fromkeys(("version", "distribution", "metadata", "require_version"), "PackageNotFoundError"),
    **dict.fromkeys(("get_distribution", "require"), "DistributionNotFound"),
    "setup": "",
}


def imported(function: str, call: ast.Call) -> list[Name]:
    if function not in _IMPORTS:
        return []
    module = text(argument(call, 0, "module", "modname") or argument(call, 0, "name"))
    if module.startswith("."):
        package = text(argument(call, 1, "package"))
        if not package or len(module) - len(module.lstrip(".")) > package.count(".") + 1:
            return []
        module = importlib.util.resolve_name(module, package)
    place = _IMPORTS[function]
    members = texts(argument(call, *place)) if place else []
    return [Name(module, (member,)) for member in members if member != "*"] or [Name(module)]


def demanded(function: str, call: ast.Call) -> list[str]:
    """What the call asks of the distribution `apex`."""
    if function not in METADATA_ERRORS:
        return []
    if function == "setup":
        asked = argument(call, len(call.args), "install_requires")
    else:
        asked = argument(call, 0, "distribution_name", "dist", "requirement")
    demands = map(requirements.demand, texts(asked))
    return [demand for demand in demands if demand is not None]
