"""Finding and reading YAML configs, and the config that a checkpoint holds."""

import os
import pickle
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import yaml

from lengthwise.data.io.text import read_text
from lengthwise.errors import ConfigError
from lengthwise.lightning_private import stored_class_path

_CONFIG = ("-c", "--config")
_TRAINING = ("seed_everything", "trainer", "optimizer", "lr_scheduler")
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package; a clone, beside src/.
_FOLDERS = (_PACKAGE / "configs", _PACKAGE.parents[1] / "configs")


def packaged_configs() -> dict[str, Path]:
    """The configs that come with lengthwise, by name."""
    folder = next((folder for folder in _FOLDERS if folder.is_dir()), _FOLDERS[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(value: str) -> str:
    """What `--config` stands for: a file, else a packaged config's name, else inline YAML."""
    path = os.path.expanduser(value)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if value.lstrip().startswith("{") or ": " in value:
        return value
    packaged = packaged_configs()
    if (name := value.removesuffix(".yaml")) in packaged:
        return str(packaged[name])
    raise ConfigError(
        f"There is no config file {value!r} (looking from {os.getcwd()}). Correct the path, or "
        f"name a packaged config, as in --config ctc: {', '.join(packaged)}."
    )


def read_config(path: str) -> str:
    """A config's text, whatever it was saved as, once it is known to be sound YAML."""
    text = read_text(path)
    try:
        document = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{path}{line}: not valid YAML ({error.problem})."
        raise ConfigError(f"{problem} {_remedy(text)}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not YAML text: {str(error).splitlines()[0]}.") from None
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{path} holds no settings. A config has keys such as model and data.")
    _refuse_tags(text, path)
    _refuse_repeats(document, path, set())
    return text


def _remedy(text: str) -> str:
    if "\N{NO-BREAK SPACE}" in text:
        return "The file holds no-break spaces, as text copied from a page does: use plain ones."
    if "```" in text:
        return "Remove the lines of backticks."
    return "Indent with spaces, not tabs, and put a Windows path or a ': ' in single quotes."


def _refuse_tags(text: str, path: str) -> None:
    for token in yaml.scan(text, yaml.SafeLoader):
        if isinstance(token, yaml.TagToken) and token.value[0] == "!":
            raise ConfigError(
                f"{path}, line {token.start_mark.line + 1}: !{token.value[1]} is a tag of "
                "HyperPyYAML, which is not read here. Write `!new:X` as `class_path: X` with its "
                "arguments under `init_args`, `!name:X` as `X`, and `!ref` as a YAML anchor."
            )


def _refuse_repeats(node: yaml.Node, path: str, visited: set[int]) -> None:
    """A YAML loader keeps the last of two equal keys, and drops the first without a word."""
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for entry in node.value:
        if isinstance(node, yaml.MappingNode):
            key, entry = entry
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise ConfigError(
                    f"{path}, line {line}: {name!r} is set already in line {lines[name]}. "
                    "Merge the two."
                )
            lines[name] = line
        _refuse_repeats(entry, path, visited)


def read_checkpoint(path: str) -> dict[str, Any]:
    """A local checkpoint, with its tensors left on disk."""
    if not os.path.isfile(path):
        folder = Path(path) if os.path.isdir(path) else Path(path).parent
        if beside := sorted(each.name for each in folder.glob("*.ckpt")):
            raise ConfigError(
                f"There is no checkpoint file {path!r}. {folder} holds {', '.join(beside[:5])}."
            )
        raise ConfigError(
            f"There is no checkpoint file {path!r} (looking from {os.getcwd()}). fit keeps "
            "best.ckpt and last.ckpt in lightning_logs/version_N/checkpoints."
        )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ConfigError(
            f"{path} is cut short, is not a checkpoint, or holds more than tensors and plain "
            f"values ({type(error).__name__}). Name a .ckpt file that fit wrote."
        ) from None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ConfigError(
            f"{path} is not a Lightning checkpoint. Name a .ckpt file that fit wrote."
        )
    return checkpoint


def stored_config(checkpoint: dict[str, Any], path: str) -> dict[str, Any]:
    """The model's class and the data's options, as a checkpoint from the command holds them."""
    model_class = stored_class_path(checkpoint.get("hyper_parameters", {}))
    if model_class is None:
        raise ConfigError(f"{path} does not say which model it holds. Pass --config as well.")
    sections = [
        checkpoint.get(key, {}) for key in ("hyper_parameters", "datamodule_hyper_parameters")
    ]
    model, data = ({key: each[key] for key in each if not key.startswith("_")} for each in sections)
    if data_class := stored_class_path(sections[1]):
        data = {"class_path": data_class, "init_args": data}
    return {"model": {"class_path": model_class, "init_args": model}, "data": data}


def _training_settings(checkpoint: str) -> dict[str, Any]:
    """What a checkpoint lacks of its run's config, from the copy that fit saved in that run."""
    saved = Path(checkpoint).absolute().parent.parent / "config.yaml"
    if saved.is_file() and (text := read_text(str(saved))).startswith("# lightning.pytorch=="):
        return {key: value for key, value in yaml.safe_load(text).items() if key in _TRAINING}
    warnings.warn(
        f"There is no {saved}, so max_epochs and the trainer's other options have their defaults. "
        "To go on as before, pass the run's config too.",
        stacklevel=1,
    )
    return {}


def with_configs_found(command: str, options: list[str]) -> list[str]:
    """The options with packaged configs resolved; with no config, the checkpoint's comes first."""
    found: list[str] = []
    for option in options:
        flag, equals, value = option.partition("=")
        found += [flag, value] if equals and flag in (*_CONFIG, "--ckpt_path") else [option]
    for place in _places_after(_CONFIG, found):
        found[place] = find_config(found[place])
    checkpoints = [found[place] for place in _places_after(["--ckpt_path"], found)]
    if not checkpoints or any(option.split("=")[0] in (*_CONFIG, "--model") for option in found):
        return found
    stored = stored_config(read_checkpoint(checkpoints[-1]), checkpoints[-1])
    if command == "fit":
        stored |= _training_settings(checkpoints[-1])
    # JSON has no infinity. All is quoted, or the parser would take the name 1e3 for a number.
    return ["--config", yaml.safe_dump(stored, default_style='"', sort_keys=False), *found]


def names_data_class(options: list[str]) -> bool:
    """Whether the options, with their configs found, choose the data module by its class."""
    for flag, value in pairwise(part for option in options for part in option.split("=", 1)):
        if flag == "--data.class_path" or (flag == "--data" and _is_class(_settings(value))):
            return True
    configs = (_settings(options[place]) for place in _places_after(_CONFIG, options))
    return any(isinstance(each, dict) and _is_class(each.get("data")) for each in configs)


def _is_class(section: Any) -> bool:
    if not isinstance(section, str) or section.endswith((".yaml", ".yml")):
        return isinstance(section, dict) and "class_path" in section
    if not re.fullmatch(r"(\w+\.)*[A-Z]\w*", section):
        raise ConfigError(
            f"data takes a data module's class or options, but is {section!r}. Give a corpus to a "
            f"split, as in --data.train {section}."
        )
    return True


def _settings(value: str) -> Any:
    """What a config file or inline YAML holds. The parser reports what is wrong with it."""
    with suppress(yaml.YAMLError):
        return yaml.safe_load(read_config(value) if os.path.isfile(value) else value)


def _places_after(flags: Collection[str], options: list[str]) -> list[int]:
    return [place for place in range(1, len(options)) if options[place - 1] in flags]
