"""The argument parser of the Trainer's commands."""

import inspect
import os
import pkgutil
import sys
from typing import Any

import jsonargparse
from lightning.pytorch.cli import LightningArgumentParser

from lengthwise.cli.configs import read_config


class Parser(LightningArgumentParser):
    """Lightning's parser, reading config files in whatever encoding they were saved."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if os.getcwd() not in sys.path:
            # A class_path may name a module in the working folder, which goes last and hides none.
            sys.path.append(os.getcwd())

    def instantiate_classes(self, cfg: Any, **kwargs: Any) -> Any:
        # A clone, so that the config that is saved keeps the names.
        cfg = cfg.clone()
        _restore_functions(cfg)
        return super().instantiate_classes(cfg, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> jsonargparse.Namespace:
        text = read_config(os.fspath(path))
        with jsonargparse.Path(path, mode="fr").relative_path_context():
            return self.parse_string(text, os.path.basename(path), *args, **kwargs)


def _restore_functions(node: Any) -> None:
    """jsonargparse leaves a builtin, such as torchaudio's default window, as its dotted name."""
    if isinstance(node, jsonargparse.Namespace):
        if "class_path" in node and "init_args" in node:
            parameters = inspect.signature(pkgutil.resolve_name(node.class_path)).parameters
            for name, value in vars(node.init_args).items():
                default = getattr(parameters.get(name), "default", None)
                if isinstance(value, str) and inspect.isbuiltin(default):
                    node.init_args[name] = pkgutil.resolve_name(value)
        node = list(vars(node).values())
    for child in node if isinstance(node, list) else ():
        _restore_functions(child)
