"""Train neural networks under logical constraints."""

import importlib
from typing import Any

_MODULES = (
    "logic.variables logic.rules logic.api constraints.compile constraints.stack "
    "constraints.storage conditioning distributions objectives lagrangian soft_logic compilers.maxsat "
    "constraints.sequences densities"
).split()


def __getattr__(name: str) -> Any:
    errors = []
    for module in _MODULES if not name.startswith("_") else ():
        try:
            found = vars(importlib.import_module(f"sof_jax.{module}"))
        except Exception as error:
            errors.append(f"{module}: {error!r}")
            continue
        if name in found and not isinstance(found[name], type(importlib)):
            globals()[name] = found[name]
            return found[name]
    raise AttributeError(f"sof_jax has no {name!r}; failed imports: {errors}")
