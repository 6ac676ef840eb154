"""The data module and the callbacks, for code that imports `pytorch_lightning`.

That package is a copy of `lightning.pytorch`, and its `Trainer` takes only its own classes. Each
class here is ours, with that package's base class put in.
"""

from typing import Any

import lightning
import pytorch_lightning

from lengthwise import callbacks, datamodule

__all__ = ["SpeechDataModule", *callbacks.__all__]


def _both_bases(name: str) -> type:
    # `pytorch_lightning`'s class comes first, or its Trainer takes every hook for overridden.
    return type(name, (getattr(pytorch_lightning, name), getattr(lightning, name)), {})


def _twin(ours: type, base: type) -> Any:
    # The name stays, since checkpoints keep state under it.
    return type(ours.__name__, (ours, base), {"__module__": __name__, "__doc__": ours.__doc__})


SpeechDataModule = _twin(datamodule.SpeechDataModule, _both_bases("LightningDataModule"))
_CALLBACK = _both_bases("Callback")
globals().update({name: _twin(getattr(callbacks, name), _CALLBACK) for name in callbacks.__all__})


def __getattr__(name: str) -> Any:  # Type checkers cannot see the callbacks above.
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
