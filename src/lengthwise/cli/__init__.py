"""The `lengthwise` command. A subcommand's module is imported only when it is called."""

import difflib
import importlib
import os
import sys
from collections.abc import Sequence

from lengthwise import __version__
from lengthwise.cli.flags import respelled
from lengthwise.cli.messages import in_short

__all__ = ["main"]

_TRAINER_COMMANDS = {
    "fit": "train a model from a YAML config",
    "validate": "score a checkpoint on the validation split",
    "test": "score a checkpoint on the test split",
    "predict": "write a checkpoint's predictions, by id",
}
_COMMANDS = {
    "demo": "train a recogniser on the embedded corpus; needs no download",
    **_TRAINER_COMMANDS,
    "audit": "compare a configured model in batches with each utterance alone",
    "export": "write a checkpoint's model as .pt2 or .onnx",
    "inspect": "describe and check a corpus",
    "pack": "write a corpus as WebDataset shards",
    "features": "write a corpus's features as Kaldi tables",
}
_HINT = "Each command takes --help. In a flag, a hyphen and an underscore are the same."
_WRONG_CALL = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `lengthwise` command. Its flags take hyphens or underscores alike.

    Args:
        argv: The subcommand and its options; by default those of the process.

    Returns:
        The exit status: 0, 1 if faults were found, or 2 for a wrong call.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments[0] if arguments else None
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"lengthwise {__version__}")
        return 0
    if command not in _COMMANDS:
        print(_usage() if command is None else _unknown(command), file=sys.stderr)
        return _WRONG_CALL
    try:
        return _dispatch(command, arguments[1:])
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has had enough; Python must not flush into the pipe at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if os.environ.get("LENGTHWISE_TRACEBACK") or (message := in_short(error)) is None:
            raise
        print(f"lengthwise {command}: error: {message}", file=sys.stderr)
        return _WRONG_CALL


def _dispatch(command: str, arguments: list[str]) -> int:
    # The other commands share Lightning's options, which have underscores.
    arguments = respelled(arguments, "-" if command in ("inspect", "pack") else "_")
    if command in _TRAINER_COMMANDS:
        return importlib.import_module("lengthwise.cli.train").run([command, *arguments])
    return importlib.import_module(f"lengthwise.cli.{command}").run(arguments)


def _usage() -> str:
    lines = [f"  {name:<10}{summary}" for name, summary in _COMMANDS.items()]
    return "\n".join(["usage: lengthwise COMMAND [options]", "", *lines, "", _HINT])


def _unknown(command: str) -> str:
    close = difflib.get_close_matches(command, _COMMANDS, n=1)
    remedy = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(_COMMANDS)}."
    return f"lengthwise: error: there is no command {command!r}. {remedy}"
