"""Every use of a private name of torch or torchaudio.

Any release of theirs may move one. `tests/test_private_names.py` notices, and says what to do.
Most are looked up only when they are used, so that a move breaks one feature and not the import.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

_F = TypeVar("_F", bound=Callable[..., Any])

# Tensors

pytree = _pytree
# A check that stays in a compiled or exported graph.
assert_in_graph = torch._assert_async


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format in the arguments of `Tensor.to`."""
    return torch._C._nn._parse_to(*args, **kwargs)


def version_of(tensor: Tensor) -> int:
    """A number that rises with each change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_under_functorch() -> bool:
    """Whether `vmap` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def fake_tensor_mode() -> Any:
    """A mode in which new tensors have shapes and no values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(value: object) -> bool:
    from torch._subclasses import fake_tensor

    return fake_tensor.is_fake(value)


# Modules

BatchNormBase = nn.modules.batchnorm._BatchNorm
# The attributes in which a module keeps its tensors and submodules, and with them its hooks.
_STATE_TABLES = ("_buffers", "_parameters", "_modules")
MODULE_TABLES = (*_STATE_TABLES, "_forward_hooks", "_forward_pre_hooks")
# torch calls this attribute in place of a module's hooks and `forward`, and does not copy it.
CALL_OVERRIDE = "_compiled_call_impl"
# Attributes that torch sets on a module, and that say nothing of what it computes.
BOOKKEEPING = (CALL_OVERRIDE, "_is_full_backward_hook")
# The code of the frame in which a module's hooks and `forward` run.
MODULE_CALL = nn.Module._call_impl.__code__


def child_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's children. Unlike `named_children`, it keeps repeats."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def backward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._backward_hooks, module._backward_pre_hooks


def global_forward_hook_tables() -> tuple[dict[int, Any], dict[int, Any]]:
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """What a call of the module runs when it has no `CALL_OVERRIDE`."""
    return module._call_impl


class CastControl(nn.Module):
    """A module that has a say in what `.to`, `.half` and the like do to its tensors."""

    def _adjust_cast(self, cast: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return cast

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(self._adjust_cast(fn), recurse)


class SharedState(nn.Module):
    """A wrapper that has the children and tensors of `original`, so that no key gains a prefix."""

    original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for table in (*_STATE_TABLES, "_non_persistent_buffers_set"):
            vars(self)[table] = vars(original)[table]
        vars(self)["original"] = original

    def _on_new_weights(self) -> None:
        """Called before a state dict is loaded."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.original._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._on_new_weights()
        self.original._load_from_state_dict(*args, **kwargs)


# Watching functions and operators

DispatchMode = TorchDispatchMode
# The names that an observer sees for `pack_padded_sequence`, and for resampling's inner function.
PACK_FUNCTION = "_pack_padded_sequence"
RESAMPLE_FUNCTION = "_apply_sinc_resample_kernel"


class EagerDispatchMode(TorchDispatchMode):
    """A mode for code that is never compiled. Others import the compiler, which takes 150 MB."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def without_modes() -> AbstractContextManager[Any]:
    """A block for an observer's own arithmetic, which no mode slows down or repairs."""
    return torch._C.DisableTorchFunction()


@contextmanager
def with_autograd() -> Iterator[None]:
    """A block inside a custom operator in which gradients can be taken, as they can outside."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def schema_of(operator: Any) -> Any:
    """An operator's `arguments`, its `returns`, and whether it `is_mutable`."""
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Whether the operator is only a call of others, which its `decompose` makes."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """torch's own spelling of an operator in simpler ones, if it has one."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


# Compiling and exporting

# The name under which the wrapper that `torch.compile` returns holds the module.
COMPILED_CHILD = "_orig_mod"
IS_OLD_TORCH = torch.__version__ < "2.14"


def unwrap_compiled(module: Any) -> Any:
    """The module inside the wrapper that `torch.compile` returns; any other value as it is."""
    return getattr(module, COMPILED_CHILD, module)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def constant_when_compiled(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which old versions trace as true under `torch.compile` too."""
    if IS_OLD_TORCH:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


@contextmanager
def as_compiling() -> Iterator[None]:
    """Keeps `is_compiling` true in a function traced on fake tensors. Old versions do not."""
    if not IS_OLD_TORCH:
        yield
        return
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def traced_on_fake_tensors(function: _F) -> _F:
    """Have the compiler run a function once on fake tensors, and not read its Python."""
    from torch._dynamo import nonstrict_trace

    return nonstrict_trace(function)  # type: ignore[return-value]


def add_guard(is_current: Callable[[], bool], subject: str) -> None:
    """Have the graph traced again once `is_current` is false. It is asked before every call."""
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import Guard, TracingContext

    def install(builder: Any, guard: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: is_current(), [subject], None)

    TracingContext.get().guards_context.dynamo_guards.add(Guard(GlobalStateSource(), install))


def symbol_of(size: Any) -> str:
    """The name of a symbolic size in the conditions that tracing records."""
    return str(size.node._expr)


def as_python(condition: Any) -> str:
    """A condition on symbolic sizes, as an expression that may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(condition)


def drop_size_checks(program: Any) -> None:
    """Take out of an exported program the checks of what tracing assumed of its inputs' sizes."""
    program._guards_code = []


def real_fft_operator() -> Any:
    return torch.ops.aten._fft_r2c.default


# Several ranks


def finished_work() -> Any:
    """What a collective operator returns, for one that is over."""
    return torch._C._distributed_c10d.FakeWork().boxed()


def fsdp_child(module: nn.Module) -> nn.Module | None:
    """The module inside a `FullyShardedDataParallel`; None for any other module."""
    name = "_fsdp_wrapped_module"
    return module._modules[name] if name in module._modules else None  # noqa: SIM401


def gather_flat_weights(wrapper: nn.Module) -> None:
    """Give the modules inside a `FullyShardedDataParallel` whole weights. A collective."""
    if not (handle := vars(wrapper).get("_handle")):
        return
    flat = handle.flat_param
    whole = flat._local_shard if hasattr(flat, "_local_shard") else flat.data
    if handle.uses_sharded_strategy:
        shard, whole = whole, whole.new_empty(whole.numel() * handle.world_size)
        dist.all_gather(list(whole.chunk(handle.world_size)), shard, handle.process_group)
    views = handle._get_unflat_views(whole[: flat._unpadded_unsharded_size.numel()])
    for (name, owner, _), view in zip(flat._param_infos, views, strict=True):
        vars(owner)[name] = view
    for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
        vars(owner)[name] = vars(first_owner)[first_name]


# Loading


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """So many bytes of shared memory, without the copy that `share_memory_` makes."""
    return torch.UntypedStorage._new_shared(size)


def pinned(batch: Any) -> Any:
    """A batch of any type in pinned memory, as a `DataLoader` would make it."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


class WorkerControl(DataLoader):
    """A loader that acts when its workers start, and chooses which ones the next pass takes."""

    def _start_workers(self, start: Callable[[], Any]) -> Any:
        return start()

    def _keep_workers(self, iterator: Any) -> None:
        self._iterator = iterator

    def _get_iterator(self) -> Any:
        return self._start_workers(super()._get_iterator)
