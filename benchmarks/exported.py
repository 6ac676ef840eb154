"""Runs exported files where lengthwise cannot be imported.

    python exported.py BATCHES RESULTS FILE...

BATCHES holds, for each file's name, a list of `(data, counts)`. RESULTS gets the outputs.
"""

import sys
from pathlib import Path

import torch


def loaded(path):
    """What maps data and counts to a list of the file's outputs."""
    if Path(path).suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda *given: list(out) if isinstance(out := module(*given), tuple) else [out]
    import onnxruntime

    session = onnxruntime.InferenceSession(path)

    def run(data, counts):
        outputs = session.run(None, {"data": data.numpy(), "counts": counts.numpy()})
        return [torch.from_numpy(each) for each in outputs]

    return run


@torch.no_grad()
def main(batches, results, *paths):
    sys.modules["lengthwise"] = None
    given, found = torch.load(batches), {}
    for path in map(Path, paths):
        run = loaded(path)
        found[path.name] = [run(*batch) for batch in given[path.name]]
    torch.save(found, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
