import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lengthwise import PaddedBatch, Seq2SeqCollater
from lengthwise.compat import from_fairseq, to_fairseq
from lengthwise.errors import ConfigError, CorpusError, LengthError


def plain(value):
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def sample(number, frames, target=(5, 2)):
    return {"id": number, "data": [np.full((frames, 2), number + 1, np.float32), target]}


def test_the_worked_example():
    samples = [
        {"id": 0, "data": [np.array([[7, 8], [9, 10]]), np.array([4, 2, 3, 1])]},
        {"id": 1, "data": [np.array([[1, 2], [3, 4], [5, 6]]), np.array([3, 2, 1])]},
    ]
    collater = Seq2SeqCollater(feature_index=0, label_index=1, pad_index=0, eos_index=1)
    assert plain(collater.collate(samples)) == {
        "id": [1, 0],
        "ntokens": 7,
        "nsentences": 2,
        "net_input": {
            "src_tokens": [[[1, 2], [3, 4], [5, 6]], [[7, 8], [9, 10], [0, 0]]],
            "src_lengths": [3, 2],
            "prev_output_tokens": [[1, 3, 2, 0], [1, 4, 2, 3]],
        },
        "target": [[3, 2, 1, 0], [4, 2, 3, 1]],
        "target_lengths": [3, 4],
    }


def test_without_targets_ntokens_counts_frames():
    batch = Seq2SeqCollater()([sample(0, 0, None), sample(1, 3, None)])
    assert (batch["ntokens"], batch["target"], batch["target_lengths"]) == (3, None, None)
    assert list(batch["net_input"]) == ["src_tokens", "src_lengths"]


def test_without_moving_eos_the_input_is_a_copy_of_the_target():
    batch = Seq2SeqCollater(move_eos_to_beginning=False)([sample(0, 2, [5, 6]), sample(1, 1, [])])
    previous = batch["net_input"]["prev_output_tokens"]
    assert previous.tolist() == batch["target"].tolist() == [[5, 6], [1, 1]]
    assert previous.data_ptr() != batch["target"].data_ptr()


def test_ties_keep_their_order_in_a_large_batch():
    assert Seq2SeqCollater()([sample(i, 2) for i in range(40)])["id"].tolist() == list(range(40))


def test_dtypes_are_promoted_and_target_tensors_keep_theirs():
    target = torch.tensor([2], dtype=torch.int32)
    features = [np.ones((2, 1), np.int64), np.full((1, 1), 0.5, np.float32)]
    batch = Seq2SeqCollater()([{"id": i, "data": [f, target]} for i, f in enumerate(features)])
    assert batch["net_input"]["src_tokens"][1, 0, 0] == 0.5
    assert batch["target"].dtype == batch["net_input"]["prev_output_tokens"].dtype == torch.int32


def test_samples_without_features_are_left_out_aloud():
    lost = {"id": 9, "data": [None, [2]]}
    assert Seq2SeqCollater().collate([]) == {}
    with pytest.warns(UserWarning, match=r"\[9, None\]"):
        assert Seq2SeqCollater().collate([lost, None]) == {}
    with pytest.warns(UserWarning, match=r"\[9\]"):
        assert Seq2SeqCollater().collate([lost, sample(0, 1)])["nsentences"] == 1


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([sample(3, 1, [5, 6, 7])], CorpusError, "sample 3 does not end in eos_index=2"),
        ([sample(3, 1, [])], CorpusError, "does not end in eos"),
        ([sample(0, 1, None), sample(1, 1)], CorpusError, r"\[0\] have no target"),
        ([sample(0, 1), sample(1, 1, None)], CorpusError, r"\[1\] have no target"),
        ([sample(0, 1), {"id": 1, "data": [np.ones((1, 1)), [2]]}], LengthError, "shape"),
        ([{"id": "a", "data": [np.ones((1, 1)), [2]]}], CorpusError, "integers"),
        ([{"id": 0, "data": [np.ones((1, 1))]}], CorpusError, "no entry 1"),
    ],
)
def test_traps_are_errors(samples, error, message):
    with pytest.raises(error, match=message):
        Seq2SeqCollater().collate(samples)


@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(0, 9), max_size=4)), min_size=1))
def test_conversions_agree_with_the_collater(items):
    samples = [sample(i, frames, [*tokens, 2]) for i, (frames, tokens) in enumerate(items)]
    expected = Seq2SeqCollater().collate(samples)
    examples = [
        {"id": i, "feats": samples[i]["data"][0], "tokens": torch.tensor(tokens).long()}
        for i, (_, tokens) in enumerate(items)
    ]
    assert plain(to_fairseq(PaddedBatch(examples), pad_index=1, eos_index=2)) == plain(expected)
    batch = from_fairseq(expected, eos_index=2)
    assert plain(to_fairseq(batch, pad_index=1, eos_index=2)) == plain(expected)
    for row, number in enumerate(batch.id.tolist()):
        assert batch.tokens.unpad()[row].tolist() == items[number][1]
        assert batch.tokens_bos.unpad()[row].tolist() == [2, *items[number][1]]


def test_names_columns_and_fillers_travel_both_ways():
    batch = PaddedBatch(
        [
            {"id": "a", "wav": torch.ones(2), "tokens": torch.tensor([7]), "text": "x", "age": 3},
            {"id": "b", "wav": torch.ones(4), "tokens": torch.tensor([8]), "text": "y", "age": 4},
        ]
    )
    batch.is_filler = True
    layout = to_fairseq(batch, pad_index=0, eos_index=2, bos_index=1, ids=[10, 20])
    assert layout["id"].tolist() == [20, 10]
    assert layout["net_input"]["prev_output_tokens"].tolist() == [[1, 8], [1, 7]]
    back = from_fairseq(layout, eos_index=2)
    assert (back.id, back.text, back.age.tolist()) == (["b", "a"], ["y", "x"], [4, 3])
    assert back.is_filler and back.wav.ids == ["b", "a"] and back.wav.counts.tolist() == [4, 2]


def test_wrong_layouts_are_refused():
    with pytest.raises(ConfigError, match="feats or wav"):
        to_fairseq(PaddedBatch([{"audio": torch.ones(2)}]), pad_index=0, eos_index=2)
    with pytest.raises(ConfigError, match="'net_input'"):
        from_fairseq({"id": torch.tensor([0])}, eos_index=2)
