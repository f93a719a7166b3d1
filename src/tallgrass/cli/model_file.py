"""A model or function named on the command line as `file.py:name`."""

import importlib.util
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from tallgrass.engine.executors.workers import keep_file_names
from tallgrass.errors import InputError


def is_code(annotation: Any) -> bool:
    kinds = annotation, *typing.get_args(annotation)
    return typing.get_origin(annotation) is Callable or any(
        getattr(each, "__name__", "") == "Model" for each in kinds
    )


def names_code(word: Any) -> bool:
    return isinstance(word, str) and (word.endswith(".py") or word.rpartition(":")[0].endswith(".py"))


def load_model(model: str, *, data: str | None = None) -> Any:
    """The model that the command names.

    Args:
        data: The JSON file of a Stan program's data.
    """
    from tallgrass.mcmc.model import Model, names_stan

    if data is None:
        return model if names_stan(model) else load_code(model, "model")
    if not names_stan(model):
        raise InputError(f"--data is for a Stan program, not for {model}. Read the data in that file.")
    return Model.from_stan(model, data)


def load_code(reference: str, role: str) -> Any:
    """Run the file and take the named value, by default the one that is named after its role.

    The file, and the modules that it imports from its own folder, travel to the workers with the tasks.
    """
    file, _, name = (f"{reference}:{role}" if reference.endswith(".py") else reference).rpartition(":")
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"tallgrass_{role}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f'"{reference}" names no Python file. Give the {role} as FILE.py:NAME.')
    loaded_before = set(sys.modules)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    for neighbour in (sys.modules.keys() - loaded_before) | {spec.name}:
        origin = Path(getattr(sys.modules[neighbour], "__file__", None) or "")
        if origin in (path, path.parent / f"{neighbour}.py", path.parent / neighbour / "__init__.py"):
            cloudpickle.register_pickle_by_value(sys.modules[neighbour])
    keep_file_names()
    if not hasattr(module, name):
        raise InputError(f'{path} defines no "{name}". Give the name of the {role} as FILE.py:NAME.')
    return getattr(module, name)
