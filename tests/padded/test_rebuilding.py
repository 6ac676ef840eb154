"""What torch does to a step's arguments: `dataclasses.replace` in FSDP, and pytrees elsewhere."""

import dataclasses
import io

import pytest
import torch
from torch.distributed.utils import _apply_to_tensors
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lengthwise import PaddedBatch, PaddedData
from lengthwise.errors import LengthError


def padded(counts=(16000, 15990), ids="ab"):
    data = torch.randn(len(counts), 3, max(counts))
    return PaddedData.from_counts(data, counts, time_dim=2, ids=list(ids))


def halve(tensor):
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


@pytest.mark.parametrize(
    "rebuild", [_apply_to_tensors, lambda change, tree: tree_map_only(torch.Tensor, change, tree)]
)
def test_a_rebuilt_batch_has_new_data_and_all_else_as_it_was(rebuild):
    batch = PaddedBatch.from_fields({"id": ["a", "b"], "wav": padded()}, is_filler=True)
    batch.origins = "kept"
    new = rebuild(halve, batch)
    assert (new.wav.data.dtype, batch.wav.data.dtype) == (torch.bfloat16, torch.float32)
    assert (new.wav.counts.tolist(), new.wav.time_dim) == ([16000, 15990], 2)
    assert (new.id, new.wav.ids, new.origins, len(new)) == (["a", "b"], ["a", "b"], "kept", 2)
    assert new.is_filler and new.wav.is_filler


def test_rebuilding_never_leaves_counts_that_do_not_fit():
    wav = padded()
    with pytest.raises(LengthError, match="from 16000 to 100 steps"):
        dataclasses.replace(wav, data=wav.data[..., :100])
    with pytest.raises(TypeError, match="with_data"):
        dataclasses.replace(wav, lengths=[1.0, 0.5])
    with pytest.raises(LengthError, match="cast its counts"):
        tree_map(torch.Tensor.bfloat16, wav)
    with pytest.raises(LengthError, match="16000"):
        tree_map(lambda tensor: tensor[..., :100], wav)
    moved = dataclasses.replace(wav, data=wav.data.mT, time_dim=1)
    assert moved.counts.tolist() == [16000, 15990]
    assert tree_leaves(tree_map(lambda tensor: tensor.ndim, wav)) == [3, 1]


class Clear(torch.nn.Module):
    def forward(self, wav):
        return wav.cleared()


def test_an_exported_program_takes_counts_and_keeps_nothing_of_its_example():
    free = torch.export.Dim.DYNAMIC
    shapes = [[{0: free, 2: free}, {0: free}]]
    program, stream = torch.export.export(Clear(), (padded(),), dynamic_shapes=shapes), io.BytesIO()
    torch.export.save(program, stream)
    other = padded((5, 9, 2), "xyz")
    for each in program, torch.export.load(stream):
        result = each.module()(other)
        assert torch.equal(result.data, other.cleared().data)
        assert (result.counts.tolist(), result.ids) == ([5, 9, 2], None)
