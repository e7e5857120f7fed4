"""Imported by fork servers only. It does the slow imports once, so that no command repeats them."""

import gc
import pkgutil
import sys
from importlib import import_module

from pydantic import BaseModel

from support.local_model import limit_inference_threads

PACKAGES = ["perdure", "perdure_activities", "perdure_flow", "perdure_store", "perdure_worker", "perdure_workflows"]
EXCLUDED_MODULES = {
    # Each command imports its own part of the CLI, as it does for a user.
    "perdure.cli",
    # These work only in their own context.
    "perdure.__main__",
    "perdure.testing.plugin",
    "perdure_store.migrations",
    "perdure_worker.guard.__main__",
    # The first inspects the terminal when it is imported, and the others import it.
    "perdure_worker.embedded.progress",
    "perdure_worker.embedded.conda_installer",
    "perdure_worker.local_model.weights",
}
LAZY_DEPENDENCIES = [
    "aiohttp",
    "alembic.command",
    "filelock",
    "genai_prices.data",
    "greenback",
    "prompt_toolkit",
    "psycopg",
    "rich.console",
    "ruamel.yaml",
    "sqlalchemy.dialects.sqlite",
    "temporalio.envconfig",
    "typer",
]


def import_package(name):
    module = import_module(name)
    for submodule in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
        if submodule.name not in EXCLUDED_MODULES:
            import_package(submodule.name)


def build_deferred_models(base):
    for model in base.__subclasses__():
        if model.__module__.startswith("perdure"):
            model.model_rebuild(raise_errors=False)
        build_deferred_models(model)


for package_name in PACKAGES:
    import_package(package_name)
for module_name in LAZY_DEPENDENCIES:
    import_module(module_name)
assert "perdure_worker.embedded.progress" not in sys.modules, "add its new importer to EXCLUDED_MODULES"
build_deferred_models(BaseModel)
limit_inference_threads()
gc.freeze()
