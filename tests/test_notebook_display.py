import base64
import io
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
import torch
from matplotlib.image import imread

import lengthwise as lw
from lengthwise import Corpus, PaddedBatch, PaddedData
from lengthwise.data.augment import SpeedPerturb

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
MARKUP = r"""<script>alert("x")</script> &amp; costs $5 or $6, \(a\) <img src='x'>"""


def page(shown):
    """Parsed as XML, which refuses any tag that is left open."""
    return ElementTree.fromstring(shown._repr_html_().replace(" controls ", ' controls="" '))


def text(element):
    return "".join(element.itertext())


def rows(shown):
    """Each row's cells, by the name of their column."""
    head, *body = page(shown).iter("tr")
    return [dict(zip(map(text, head), row, strict=True)) for row in body]


def embedded(url):
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))


def heard(cell):
    return soundfile.read(embedded(cell.find("audio").get("src")), dtype="float32")


def batch_of(data, counts, rate=None, **options):
    padded = PaddedData.from_counts(data, counts, **options)
    return PaddedBatch.from_fields({"wav": padded.with_clock(rate) if rate else padded})


@pytest.mark.parametrize("augment", [[], [SpeedPerturb([0.8])]])
def test_a_loaders_batch_shows_each_utterance_up_to_its_end_with_its_text_and_sound(augment):
    options = {"sample_rate": 8000, "batch_size": 3, "num_workers": 0, "augment": augment}
    data = lw.SpeechDataModule("demo:valid", **options)
    batch = next(iter(data.train_dataloader()))
    for row, name, said, wav in zip(
        rows(batch), batch.id, batch.text, batch.wav.unpad(), strict=True
    ):
        assert (text(row["id"]), text(row["text"])) == (name, said)
        samples, rate = heard(row["wav"])
        assert rate == 8000
        np.testing.assert_allclose(samples, wav, atol=2**-15)
        padding = row["wav"].find("svg/rect")
        start, size = float(padding.get("x")), float(padding.get("width"))
        assert start / (start + size) == pytest.approx(len(wav) / batch.wav.width, abs=1e-3)


def test_the_padding_is_neither_drawn_nor_played_and_the_batch_is_left_as_it_was():
    clean = batch_of(torch.randn(2, 900), [900, 500], 8000)
    dirty = PaddedBatch.from_fields({"wav": clean.wav.cleared(torch.nan)})
    dirty.wav.data.requires_grad_()
    assert dirty._repr_html_() == clean._repr_html_()
    assert dirty.wav.data[1, 500:].isnan().all()


def test_a_click_is_drawn_where_it_is():
    data = torch.zeros(1, 30000)
    data[0, 10050] = 0.1
    points = rows(batch_of(data, [20000]))[0]["wav"].find("svg/polygon").get("points")
    x, _ = min(np.array([pair.split(",") for pair in points.split()], float), key=lambda p: p[1])
    assert x / 300 == pytest.approx(10050 / 30000, abs=0.005)


def test_there_is_no_player_without_a_clock_at_the_rate_of_audio():
    data = torch.randn(2, 16000)
    loader = lw.SpeechDataModule("demo:valid", batch_size=2, num_workers=0).train_dataloader()
    stale = next(iter(loader)).wav.with_data(data[:, ::2], counts=[9, 9])
    batches = [batch_of(data, [9, 9], rate) for rate in (None, 100)]
    for batch in [*batches, PaddedBatch.from_fields({"wav": stale})]:
        assert page(batch).find(".//polygon") is not None
        assert page(batch).find(".//audio") is None


@pytest.mark.parametrize("time_dim", [1, 2])
def test_channels_are_drawn_apart_and_played_as_their_mean(time_dim):
    data = torch.rand(1, 700, 2) - 0.5
    cell = rows(batch_of(data.movedim(1, time_dim), [600], 16000, time_dim=time_dim))[0]["wav"]
    assert len(cell.findall("svg/polygon")) == 2
    np.testing.assert_allclose(heard(cell)[0], data[0, :600].mean(1), atol=2**-15)


def test_loud_audio_is_turned_down_and_16_bit_samples_play_as_they_are():
    wav = torch.linspace(-1, 0.5, 100)[None]
    for data in (wav * 40, (wav * 32768).to(torch.int16)):
        samples, _ = heard(rows(batch_of(data, [100], 8000))[0]["wav"])
        np.testing.assert_allclose(samples, wav[0], atol=2**-15)


def test_features_are_an_image_with_the_first_at_the_bottom():
    data = torch.zeros(1, 30, 10)
    data[0, 4, 0] = 7
    cell = rows(batch_of(data, [20], 100))[0]["wav"]
    pixels = imread(embedded(cell.find("svg/image").get("href")))
    assert pixels.shape == (10, 20)
    assert np.argwhere(pixels < 1).tolist() == [[9, 4]]


@pytest.mark.parametrize("shape", [(), (2,), (40,), (3, 50), (0,)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64"])
def test_empty_rows_and_values_that_are_not_finite_are_counted(shape, dtype):
    data = torch.ones(4, 50, *shape, dtype=getattr(torch, dtype))
    data[1, 3], data[1, 4], data[2] = torch.inf, -torch.inf, torch.nan
    cells = [row["wav"] for row in rows(batch_of(data, [50, 20, 7, 0], 8000))]
    found = [re.search(r"([\d,]+) not finite", text(cell)) for cell in cells]
    counts = [int(each[1].replace(",", "")) if each else 0 for each in found]
    assert counts == [steps * data[0, 0].numel() for steps in (0, 2, 7, 0)]
    assert "0 of 50 steps" in text(cells[3]) and cells[3].find("audio") is None
    assert not any("nan" in each.get("points") for cell in cells for each in cell.iter("polygon"))


def test_other_fields_are_listed():
    example = {"label": 3, "score": 0.25, "box": {"a": 1}, "wav": torch.ones(3), "id": "a"}
    batch = PaddedBatch([example | {"tokens": torch.arange(count)} for count in (9, 2)])
    batch.is_filler = True
    first, second = ({name: text(cell) for name, cell in row.items()} for row in rows(batch))
    assert list(first) == ["id", "wav", "label", "score", "box", "tokens"]
    assert (first["label"], first["score"], first["box"]) == ("3", "0.25", "{'a': 1}")
    assert first["tokens"].startswith("0 1 2 3 4 5 …") and second["tokens"] == "0 12 of 9 steps"
    assert "filler" in text(page(batch))
    assert "torch.float32" in text(rows(batch.to("meta"))[0]["wav"])


def test_ids_transcripts_and_column_names_stay_text():
    row = {"id": MARKUP, "text": MARKUP, "<img> $a$": MARKUP}
    corpus = Corpus.from_rows([row | {"wav": "<b>$a$.wav", "duration": 1}])
    corpus.name, corpus.dropped = MARKUP, {MARKUP: 1}
    for shown in (corpus, PaddedBatch([row])):
        assert [text(rows(shown)[0][name]) for name in row] == [MARKUP] * 3
        assert not {"script", "img"} & {element.tag for element in page(shown).iter()}
        # MathJax looks for a pair of delimiters within one piece of text.
        assert {each for each in page(shown).itertext() if re.search(r"[$\\]", each)} == {"$", "\\"}


def test_control_codes_are_spelled_out_and_other_scripts_are_not():
    (row,) = rows(PaddedBatch([{"id": "a\x1b\udc80", "text": "می\u200cروم 你好"}]))
    assert (text(row["id"]), text(row["text"])) == (r"a\x1b\udc80", "می\u200cروم 你好")


def test_a_large_batch_gives_a_bounded_page_that_says_what_it_leaves_out():
    wav = PaddedData(torch.randn(200_000).expand(500, -1), [1.0] * 500).with_clock(16000)
    fields = {f"wav{n}": wav for n in range(20)} | {"text": ["word " * 10**5] * 500}
    batch = PaddedBatch.from_fields(fields)
    assert len(batch._repr_html_()) < 2.5e6
    shown = text(page(batch))
    assert "492 more rows and 9 more columns" in shown and "plays the first 1.5 s" in shown


def test_a_corpus_shows_its_summary_and_first_rows_without_opening_audio():
    corpus = Corpus.from_rows(
        {"id": f"u{n}", "wav": f"absent/{n}.wav", "duration": 1 + n % 4, "spk_id": f"s{n % 7}"}
        for n in range(4000)
    ).filter(max_duration=3)
    shown = text(page(corpus))
    assert "3,000 utterances, 1.67 h in all; 1.00 to 3.00 s each, median 2.00 s; 7 spea" in shown
    assert "Left out: 1,000 " in shown and "2,992 more rows" in shown
    fourth = {name: text(cell) for name, cell in rows(corpus)[3].items()}
    assert fourth == {"id": "u4", "wav": "4.wav", "duration": "1", "spk_id": "s4"}


def test_a_corpus_names_its_audio_without_samples_or_credentials(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(9000), 8000)
    audio = [
        {"array": np.zeros(8000), "sampling_rate": 8000},
        {"file": str(tmp_path / "a.wav"), "start": 80, "stop": 8080},
        "memory://user:secret@bucket/b.wav?token=se/cret",
    ]
    corpus = Corpus.from_rows({"id": n, "wav": wav, "duration": 1} for n, wav in enumerate(audio))
    names = [text(row["wav"]) for row in rows(corpus)]
    assert names == ["in memory", "a.wavfrom sample 80 to 8080", "b.wav"]


def test_showing_a_corpus_does_not_import_torch():
    script = (
        "import sys, lengthwise as lw\n"
        "assert '<table' in lw.Corpus.read('demo:test')._repr_html_()\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
