"""Finding the task modules, and the app that they fill."""

from __future__ import annotations

import importlib
import os
import sys
import tomllib
import traceback
from collections.abc import Sequence
from pathlib import Path

from rqlimit._app import App, apps
from rqlimit._errors import ConfigurationError


def module_names(given: Sequence[str]) -> list[str]:
    """Those given; or else RQLIMIT_TASKS; or else `tasks` under [tool.rqlimit] in ./pyproject.toml."""
    names = _split(given) or _split([os.environ.get("RQLIMIT_TASKS", "")]) or _split(_from_pyproject())
    if not names:
        raise ConfigurationError(
            "No task module is named. Give one, as in `rqlimit worker myproject.tasks`; or set RQLIMIT_TASKS; "
            'or put tasks = ["myproject.tasks"] under [tool.rqlimit] in pyproject.toml.'
        )
    return [_dotted(name) for name in names]


def load_app(names: Sequence[str], url: str | None = None, namespace: str | None = None) -> App:
    """Import the modules, and return the one app that has tasks. "module:name" picks among several."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    chosen: list[App] = []
    for name in names:
        module, _, attribute = name.partition(":")
        found = _import(module)
        if isinstance(named := getattr(found, attribute, None), App):
            chosen.append(named)
        elif attribute:
            raise ConfigurationError(f"{module} has no App called {attribute!r}.")
    candidates = set(chosen) or {app for app in apps if app.definitions}
    if not candidates:
        raise ConfigurationError(f"There is no task in {', '.join(names)}. Decorate a function with @task.")
    if len(candidates) > 1:
        raise ConfigurationError(
            f"{', '.join(names)} put tasks in {len(candidates)} apps. Name the one to serve, as MODULE:NAME."
        )
    app = candidates.pop()
    app.configure(url, namespace=namespace)
    return app


def _split(texts: Sequence[str]) -> list[str]:
    return " ".join(texts).replace(",", " ").split()


def _dotted(name: str) -> str:
    """A shell completes a module's name as a path."""
    path, colon, attribute = name.partition(":")
    parts = Path(os.path.relpath(path.removesuffix(".py") or ".")).parts
    if not parts or parts[0] == os.pardir:
        raise ConfigurationError(
            f"{name!r} is not a module within {os.getcwd()}. Run this from the project's folder, "
            "and name a module, as in myproject.tasks."
        )
    return ".".join(parts).removesuffix(".__init__") + colon + attribute


def _import(module: str) -> object:
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f"There is no module {module!r} in {os.getcwd()} or among the installed packages. "
                "Check its name, and run this from the project's folder."
            ) from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise ConfigurationError(
            f"Importing {module} failed{where}: {type(error).__name__}: {error}"
        ) from error


def _from_pyproject() -> list[str]:
    try:
        project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        raise ConfigurationError(
            f"pyproject.toml cannot be read: {error}. It must be TOML, in UTF-8."
        ) from None
    match project:
        case {"tool": {"rqlimit": {"tasks": tasks}}}:
            names = [tasks] if isinstance(tasks, str) else tasks
        case _:
            return []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigurationError(
            '[tool.rqlimit] tasks must be a list of modules, such as ["myproject.tasks"].'
        )
    return names
