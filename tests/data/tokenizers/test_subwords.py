import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sentencepiece
import torch

from lengthwise.data.tokenizers import (
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    make_tokenizer,
    restore_tokenizer,
)
from lengthwise.errors import ConfigError, CorpusError

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=4)) for seed in range(100)]
STORED = json.loads((Path(__file__).parent / "stored" / "version1.json").read_text())


def through_a_checkpoint(tokenizer, folder):
    torch.save(tokenizer.state_dict(), folder / "state.pt")
    restored = restore_tokenizer(torch.load(folder / "state.pt", weights_only=True))
    assert restored.state_dict() == tokenizer.state_dict()
    return pickle.loads(pickle.dumps(restored))


@pytest.mark.parametrize("kind", ["char", "word", "sentencepiece", "huggingface"])
def test_stored_state_still_loads(kind, tmp_path):
    sample = STORED[kind]
    tokenizer = through_a_checkpoint(restore_tokenizer(sample["state"]), tmp_path)
    assert tokenizer.targets("Three one").tokens_bos == sample["tokens_bos"]
    assert tokenizer.decode(sample["tokens_bos"]) == "three one"


def test_foreign_state_is_refused():
    state = STORED["char"]["state"]
    with pytest.raises(CorpusError, match="format 2.*Upgrade"):
        restore_tokenizer(state | {"version": 2})
    with pytest.raises(ConfigError, match="mine.Own, which is not imported"):
        restore_tokenizer(state | {"kind": "mine.Own"})
    with pytest.raises(CorpusError, match="not a tokenizer's state"):
        restore_tokenizer({})


class Bytes(Tokenizer):
    vocab_size = 260

    def split(self, text):
        return [4 + byte for byte in text.encode()]

    def join(self, ids):
        return bytes(each - 4 for each in ids).decode()

    def options(self):
        return {}


def test_a_users_own_tokenizer_is_stored_too():
    restored = restore_tokenizer(Bytes(normalize=["upper"]).state_dict())
    assert restored.decode(restored.targets("né").tokens_eos) == "NÉ"


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_sentencepiece_trains_to_the_size_asked_for(model_type, tmp_path):
    options = {"model_type": model_type, "special_tokens": ["<en>"], "prefix": ["<s>", "<{lang}>"]}
    trained = SentencePieceTokenizer(vocab_size=28, **options).fit(TEXTS)
    tokenizer = through_a_checkpoint(trained, tmp_path)
    assert (tokenizer.vocab_size, tokenizer.blank_id, tokenizer.eos_id) == (28, 0, 2)
    assert tokenizer.prefix({"lang": "en"}) == [1, 4]
    for text in TEXTS:
        assert tokenizer.decode(tokenizer.targets(text, {"lang": "en"}).tokens_bos) == text
    assert sum(len(tokenizer.encode(text)) for text in TEXTS) < sum(map(len, TEXTS))
    assert tokenizer.count_unknown(["oné twö é"]) == {"é": 2, "ö": 1}


def test_sentencepiece_trains_once_and_the_same_on_another_node(tmp_path, monkeypatch):
    runs, train = [], sentencepiece.SentencePieceTrainer.train
    monkeypatch.setattr(
        sentencepiece.SentencePieceTrainer, "train", lambda **kw: runs.append(train(**kw))
    )
    monkeypatch.setenv("LENGTHWISE_CACHE", str(tmp_path / "first"))
    with ThreadPoolExecutor(3) as ranks:
        states = list(ranks.map(lambda _: make_tokenizer("sentencepiece").fit(TEXTS), range(3)))
    assert len(runs) == 1
    monkeypatch.setenv("LENGTHWISE_CACHE", str(tmp_path / "second"))
    elsewhere = make_tokenizer("sentencepiece").fit(TEXTS[::-1])
    assert len(runs) == 2
    assert all(each.state_dict() == elsewhere.state_dict() for each in states)


def test_a_loaded_model_keeps_its_ids_and_frees_the_blank(tmp_path):
    path = tmp_path / "plain.model"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=tmp_path / "plain", vocab_size=25, minloglevel=2
    )
    own = sentencepiece.SentencePieceProcessor(str(path))
    with pytest.raises(ConfigError, match="real symbol"):
        SentencePieceTokenizer(path, blank_id=7)
    with pytest.raises(CorpusError, match="is the blank"):
        SentencePieceTokenizer(path, blank_id=0).encode("é")
    assert SentencePieceTokenizer(path, blank_id=25).vocab_size == 26
    with pytest.raises(CorpusError, match="not the .vocab file"):
        SentencePieceTokenizer(tmp_path / "plain.vocab")
    tokenizer = SentencePieceTokenizer(path)
    path.unlink()
    tokenizer = through_a_checkpoint(tokenizer, tmp_path)
    assert tokenizer.encode(TEXTS[0]) == own.encode(TEXTS[0])
    assert (tokenizer.blank_id, tokenizer.unk_id, tokenizer.vocab_size) == (0, 25, 26)
    assert tokenizer.encode("é")[-1] == 25
    assert tokenizer.decode(tokenizer.encode("oneé")) == "one<unk>"


def test_too_large_a_vocabulary_names_the_limit():
    with pytest.raises(ConfigError, match="vocab_size=5000.*<="):
        SentencePieceTokenizer(vocab_size=5000).fit(TEXTS)


def from_the_hub(name, **options):
    try:
        return HuggingFaceTokenizer(name, **options)
    except ConfigError as error:
        if "Cannot load" not in str(error):
            raise
        pytest.skip(f"needs the tokenizer of {name}")


def test_wav2vec2_pads_with_its_blank_and_keeps_double_letters(tmp_path):
    loaded = from_the_hub("facebook/wav2vec2-base-960h", normalize=["upper"])
    tokenizer = through_a_checkpoint(loaded, tmp_path)
    assert (tokenizer.vocab_size, tokenizer.blank_id, tokenizer.pad_id) == (32, 0, 0)
    assert tokenizer.encode("hello a") == [11, 5, 15, 15, 8, 4, 7]
    assert tokenizer.decode([0, 11, 5, 15, 0, 15, 8, 4, 7, 2]) == "HELLO A"
    assert tokenizer.count_unknown(["it's 42, 4"]) == {"4": 2, "2": 1, ",": 1}
    for real in (4, 5):
        with pytest.raises(ConfigError, match="real symbol"):
            restore_tokenizer(
                loaded.state_dict() | {"options": loaded.options() | {"blank_id": real}}
            )


def test_whisper_opens_with_the_rows_language(tmp_path):
    prefix = ["<|startoftranscript|>", "<|{language}|>", "<|transcribe|>", "<|notimestamps|>"]
    tokenizer = through_a_checkpoint(from_the_hub("openai/whisper-tiny", prefix=prefix), tmp_path)
    own = from_the_hub("openai/whisper-tiny", load_options={"language": "de", "task": "transcribe"})
    text = "Grüße, 世界!"
    targets = tokenizer.targets(text, {"language": "de"})
    assert [*targets.tokens_bos, tokenizer.eos_id] == own._inner(text).input_ids
    assert targets.tokens_eos[targets.tokens_skip :] == [*targets.tokens, 50257]
    assert own.targets(text) == targets
    assert tokenizer.prefix({"language": "en"}) == [50258, 50259, 50359, 50363]
    assert tokenizer.decode(targets.tokens_bos) == text
    assert (tokenizer.vocab_size, tokenizer.unk_id) == (51865, None)
