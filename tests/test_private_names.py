"""Private names of torch and Lightning are used in one module each, and are still there."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import lengthwise
from lengthwise.torch_private import IS_OLD_TORCH

SOURCE = Path(lengthwise.__file__).parent
MOVED = """{name} is no longer in {place}.

1. Find what took its place: search the installed package, and its history, for the name.
2. Change the function that uses it in src/lengthwise/{file}. No other file names it.
3. That has to work on the oldest version in pyproject.toml too; otherwise raise that version.
4. Give the new name and its place in this file, and run the whole suite: it tests the behaviour.
"""
STRAY = """Private names of other packages are used outside the modules for them:

{found}

Use a public name if there is one. Otherwise write a function for it in torch_private.py or
lightning_private.py, and give the name's place in tests/test_private_names.py. The first use for
jsonargparse, of which we use no private name, starts a module of its own.
"""
# By our module: the private names in it, under the object that has them or whose source sets them.
PLACES = {
    "torch_private.py": {
        "torch": "_C _assert_async _dynamo _guards _decomp _subclasses",
        "torch:Tensor": "_base _version",
        "torch:UntypedStorage": "_new_shared",
        "torch:ops.aten": "_fft_r2c",
        "torch:_C": "_nn _are_functorch_transforms_active _SetExcludeDispatchKeyGuard "
        "_distributed_c10d",
        "torch:_C._nn": "_parse_to",
        "torch._dynamo.decorators": "_dynamo_marked_constant",
        "torch._dynamo.eval_frame": "_orig_mod _torchdynamo_orig_callable",
        "torch._ops:OpOverload": "_schema",
        "torch.compiler": "_is_compiling_flag _is_exporting_flag",
        "torch.distributed.fsdp._common_utils": "_fsdp_wrapped_module _handle",
        "torch.distributed.fsdp._flat_param": "_local_shard _get_unflat_views _param_infos "
        "_shared_param_infos _unpadded_unsharded_size",
        "torch.export:ExportedProgram": "_guards_code",
        "torch.fx.experimental.sym_node:SymNode": "_expr",
        "torch.nn:Module": "_apply _call_impl _compiled_call_impl _load_from_state_dict _modules "
        "_parameters _buffers _non_persistent_buffers_set _forward_hooks _forward_pre_hooks "
        "_backward_hooks _backward_pre_hooks _is_full_backward_hook",
        "torch.nn.modules.batchnorm": "_BatchNorm",
        "torch.nn.modules.module": "_global_forward_hooks _global_forward_pre_hooks",
        "torch.nn.utils.rnn": "_pack_padded_sequence",
        "torch.overrides": "_get_current_function_mode",
        "torch.utils": "_pytree _python_dispatch _sympy",
        "torch.utils._python_dispatch:TorchDispatchMode": "_should_skip_dynamo",
        "torch.utils.data": "_utils",
        "torch.utils.data:DataLoader": "_get_iterator _iterator",
        "torchaudio.functional.functional": "_apply_sinc_resample_kernel",
    },
    "lightning_private.py": {
        "lightning.pytorch:LightningModule": "_trainer _current_fx_name _on_before_batch_transfer",
        "lightning.pytorch:Trainer": "_logger_connector _checkpoint_connector",
        "lightning.pytorch.cli": "_parse_ckpt_path _class_path _instantiator",
        "lightning.pytorch.core.mixins.hparams_mixin": "_hparams_initial",
        "lightning.pytorch.core.optimizer": "_init_optimizers_and_lr_schedulers",
        "lightning.pytorch.loops.fit_loop": "_FitLoop _data_source _request_dataloader "
        "_combined_loader _combined_loader_states_to_load",
        "lightning.pytorch.loops.training_epoch_loop": "_build_kwargs",
        "lightning.pytorch.strategies:Strategy": "_lightning_optimizers",
        "lightning.pytorch.trainer.call": "_call_callback_hooks _call_lightning_module_hook",
        "lightning.pytorch.trainer.connectors.checkpoint_connector": "_loaded_checkpoint",
        "lightning.pytorch.trainer.connectors.logger_connector.logger_connector": (
            "_callback_metrics"
        ),
    },
}
# Names that only the older versions of torch need.
UNUSED = set() if IS_OLD_TORCH else {"_is_compiling_flag", "_is_exporting_flag"}
KNOWN = {file: set(" ".join(places.values()).split()) for file, places in PLACES.items()}
# Documented despite the underscore: named tuples, `sys`, notebooks, and fsspec's file systems.
DOCUMENTED = {"_asdict", "_make", "_field_defaults", "_getframe", "_current_frames", "_repr_png_"}
DOCUMENTED |= {"_strip_protocol"}
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined_names(tree):
    """Our own private names: those of definitions, variables, and attributes set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (getattr(node.value, "id", "") == "self")


def foreign_names(tree, any_text=False):
    """Each (line, private name) that is not ours. A string counts if it is a name that we know."""
    known = set().union(*KNOWN.values())
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.FunctionDef):
            names = [node.name]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_name = re.fullmatch(r"[\w.]+", node.value)
            names = [n for n in node.value.split(".") if is_name and (any_text or n in known)]
        for name in filter(is_private, names):
            if name in known - SHARED or name not in OURS | DOCUMENTED:
                yield node.lineno, name


OURS = {name for tree in TREES.values() for name in defined_names(tree)}
# Our own classes have attributes of these names too.
SHARED = {"_trainer", "_guards", "_handle"}


def test_no_other_file_uses_a_private_name():
    found = [
        f"{path.relative_to(SOURCE)}:{line}: {name}"
        for path, tree in sorted(TREES.items())
        if path.name not in PLACES
        for line, name in foreign_names(tree)
    ]
    assert not found, STRAY.format(found="\n".join(found))


@pytest.mark.parametrize(
    "code",
    [
        "module._forward_hooks",
        "parser._actions",
        "getattr(module, '_orig_mod', module)",
        "from torch.utils._pytree import tree_map",
        "from jsonargparse._util import import_object",
        "class Layer(nn.Module):\n    def _apply(self, fn): ...",
    ],
)
def test_a_stray_use_is_found(code):
    assert list(foreign_names(ast.parse(code)))


@pytest.mark.parametrize("file", PLACES)
def test_every_private_name_has_its_place_here(file):
    used = {name for _, name in foreign_names(TREES[SOURCE / file], any_text=True)}
    assert used == KNOWN[file] - (SHARED - used), f"Bring PLACES up to date with {file}."


def is_in(name, place):
    try:
        owner = pkgutil.resolve_name(place)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name):
        return True
    if hasattr(owner, "__path__"):
        return importlib.util.find_spec(f"{owner.__name__}.{name}") is not None
    try:
        return re.search(rf"\b{name}\b", inspect.getsource(owner)) is not None
    except (TypeError, OSError):  # written in C++
        return False


@pytest.mark.parametrize("file", PLACES)
def test_the_private_names_are_still_there(file):
    for place, names in PLACES[file].items():
        assert not is_in("_no_such_name", place)
        for name in sorted(set(names.split()) - UNUSED):
            assert is_in(name, place), MOVED.format(name=name, place=place, file=file)
