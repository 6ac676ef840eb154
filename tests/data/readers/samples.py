"""Three short utterances, written in every layout."""

import csv
import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from lengthwise.data.audio import AudioReader

RATE = 8000
TEXTS = {"007": "null", "a-2": 'say "zéro", twice', "b-3": "NA"}
COUNTS = {"007": 4000, "a-2": 9876, "b-3": 2002}


def samples(count):
    return np.random.default_rng(count).integers(-9000, 9000, count).astype(np.int16)


def encoded(pcm, kind="WAV", rate=RATE):
    stream = io.BytesIO()
    soundfile.write(stream, pcm, rate, format=kind)
    return stream.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_audio(folder, prefix="wav/"):
    for name, count in COUNTS.items():
        write(folder / f"{prefix}{name}.wav", encoded(samples(count)))


def table(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def tar(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def decoded(corpus, field="wav"):
    reader = AudioReader(RATE)
    sources = corpus.sources(range(len(corpus)), field)
    return [np.round(reader.read(source) * 32768).astype(np.int16) for source in sources]


def assert_is_the_sample(corpus):
    rows = corpus.take(range(len(corpus)))
    assert dict(zip(rows.ids, rows.texts, strict=True)) == TEXTS
    np.testing.assert_allclose(rows.durations, [count / RATE for count in COUNTS.values()])
    for found, count in zip(decoded(corpus), COUNTS.values(), strict=True):
        np.testing.assert_array_equal(found, samples(count))


def each():
    return [(name, text, COUNTS[name]) for name, text in TEXTS.items()]


def csv_rows():
    rows = [[n, c / RATE, f"$data_root/wav/{n}.wav", 0, c, n[0], t] for n, t, c in each()]
    return [["ID", "duration", "wav", "start", "stop", "spk_id", "wrd"], *rows]


def nemo_rows():
    return [
        {"audio_filepath": f"wav/{n}.wav", "duration": c / RATE, "text": t} for n, t, c in each()
    ]


def keyed_rows():
    return {
        n: {"wav": {"file": f"{{data_root}}/wav/{n}.wav", "start": 0, "stop": c}, "words": t}
        for n, t, c in each()
    }


def lhotse_records(source_type="file"):
    recordings, supervisions, cuts = [], [], []
    for name, text, count in each():
        span = {"start": 0, "duration": count / RATE, "channel": 0}
        source = {"type": source_type, "channels": [0], "source": f"wav/{name}.wav"}
        recording = {"id": name, "sources": [source], "sampling_rate": RATE}
        recordings.append(recording | {"num_samples": count, "duration": count / RATE})
        supervisions.append({"id": name, "recording_id": name, **span, "text": text})
        parts = {"supervisions": supervisions[-1:], "recording": recordings[-1], "type": "MonoCut"}
        cuts.append({"id": name, **span, **parts})
    return recordings, supervisions, cuts


def _supervisions(folder):
    recordings, supervisions, _ = lhotse_records()
    write(folder / "x_recordings_dev.jsonl", json_lines(recordings))
    return write(folder / "x_supervisions_dev.jsonl", json_lines(supervisions))


def _shar(folder):
    write(folder / "cuts.000000.jsonl", json_lines(lhotse_records("shar")[2]))
    members = [(f"{n}.flac", encoded(samples(c), "FLAC")) for n, _, c in each()]
    write(folder / "recording.000000.tar", tar(members))
    return folder


def _kaldi(folder):
    write(folder / "long.wav", encoded(np.concatenate([samples(c) for c in COUNTS.values()])))
    edges = np.cumsum([0, *COUNTS.values()]) / RATE
    write(folder / "wav.scp", "long long.wav\n")
    spans = zip(COUNTS, edges, edges[1:], strict=False)
    write(folder / "segments", "".join(f"{n} long {a} {b}\n" for n, a, b in spans))
    write(folder / "text", "".join(f"{n} {t}\n" for n, t, _ in each()))
    write(folder / "utt2spk", "".join(f"{n} {n[0]}\n" for n in TEXTS))
    return folder


def _wav2vec(folder):
    write(
        folder / "dev.ltr", "".join(" ".join(t.replace(" ", "|")) + " |\n" for t in TEXTS.values())
    )
    return write(folder / "dev.tsv", "wav\n" + "".join(f"{n}.wav\t{c}\n" for n, _, c in each()))


def _s2t(folder):
    with zipfile.ZipFile(folder / "audio.zip", "w") as archive:
        for name, _, count in each():
            archive.writestr(name, encoded(samples(count), "FLAC"))
    rows = [["id", "audio", "n_frames", "tgt_text"]]
    for (name, text, count), info in zip(each(), archive.infolist(), strict=True):
        offset = info.header_offset + 30 + len(name)
        rows.append([name, f"audio.zip:{offset}:{info.file_size}", count, text])
    dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE, "escapechar": "\\"}
    return write(folder / "dev.tsv", table(rows, **dialect))


def _common_voice(folder):
    write_audio(folder, "clips/")
    rows = "".join(f"x\t{n}.wav\t{t}\t\n" for n, t, _ in each())
    return write(folder / "dev.tsv", "client_id\tpath\tsentence\tage\n" + rows)


def _librispeech(folder):
    write(folder / "wav/1-2.trans.txt", "".join(f"{n} {t}\n" for n, t, _ in each()))
    return folder


def _audiofolder(folder):
    rows = ({"file_name": f"wav/{n}.wav", "transcription": t} for n, t, _ in each())
    return write(folder / "metadata.jsonl", json_lines(rows)).parent


def _parquet(folder):
    rows = [
        {"audio": {"bytes": encoded(samples(c)), "path": f"{n}.wav"}, "sentence": t, "start": 5.5}
        for n, t, c in each()
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "dev.parquet", row_group_size=2)
    return folder / "dev.parquet"


def _webdataset(folder, name="dev.tar"):
    members = []
    for key, text, count in each():
        members.append((f"{key}.json", b'{"speaker": "x", "start": 5.5, "end": 9}'))
        members += [(f"{key}.txt", text.encode()), (f"{key}.flac", encoded(samples(count), "FLAC"))]
    return write(folder / name, tar(members))


def _folder(folder):
    for name, text in TEXTS.items():
        write(folder / f"wav/{name}.txt", text + "\n")
    return folder


LAYOUTS = {
    "csv": lambda folder: write(folder / "dev.csv", table(csv_rows())),
    "csv gzip": lambda folder: write(folder / "dev.csv.gz", table(csv_rows())),
    "csv tabs": lambda folder: write(folder / "dev.tsv", table(csv_rows(), delimiter="\t")),
    "json": lambda folder: write(folder / "dev.json", json.dumps(keyed_rows(), indent=2)),
    "json array": lambda folder: write(folder / "dev.json", json.dumps(nemo_rows())),
    "json lines": lambda folder: write(folder / "dev.json", json_lines(nemo_rows())),
    "lhotse": lambda folder: write(folder / "cuts.jsonl", json_lines(lhotse_records()[2])),
    "lhotse supervisions": _supervisions,
    "lhotse_shar": _shar,
    "kaldi": _kaldi,
    "fairseq_wav2vec": _wav2vec,
    "fairseq_s2t": _s2t,
    "common_voice": _common_voice,
    "librispeech": _librispeech,
    "hf_audiofolder": _audiofolder,
    "parquet": _parquet,
    "webdataset": _webdataset,
    "webdataset gzip": lambda folder: _webdataset(folder, "dev.tar.gz"),
    "folder": _folder,
}


def make(layout, folder):
    write_audio(folder)
    return LAYOUTS[layout](folder)
