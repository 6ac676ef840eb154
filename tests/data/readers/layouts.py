"""Four made-up utterances of two speakers, laid out as well-known corpora are.

Each function writes a layout and returns the path to read, with the speakers' names or None.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.data.readers.samples import encoded, json_lines, samples, tar, write

RATE = 16000
TEXTS = ["rain fell on the café", "two owls left the barn", "a bell rang twice", "we row at noon"]
COUNTS = [4000, 6400, 8000, 9600]
STARTS = [0.25, 1.0, 0.5, 1.25]


def each(*speakers):
    """Each utterance's number, speaker, text and samples."""
    speakers = speakers or ("a", "b")
    return [(n, speakers[n // 2], TEXTS[n], samples(COUNTS[n])) for n in range(4)]


def sound(pcm, ending="wav"):
    return encoded(pcm, {"wav": "WAV", "flac": "FLAC", "sph": "NIST"}[ending], RATE)


def lines(path, rows):
    return write(path, "".join(f"{row}\n" for row in rows))


def timed(number):
    """The utterances of a long recording, with their start and stop."""
    chosen = (2 * number, 2 * number + 1)
    return [(STARTS[n], STARTS[n] + COUNTS[n] / RATE, TEXTS[n]) for n in chosen]


def recording(number, ending="wav"):
    pcm = np.zeros(2 * RATE, np.int16)
    for n in (2 * number, 2 * number + 1):
        pcm[round(STARTS[n] * RATE) :][: COUNTS[n]] = samples(COUNTS[n])
    return sound(pcm, ending)


def ljspeech(folder):
    for n, _, _, pcm in each():
        write(folder / f"wavs/LJ7-{n}.wav", sound(pcm))
    lines(
        folder / "metadata.csv", (f"LJ7-{n}|{t.replace('two', '2')}|{t}" for n, _, t, _ in each())
    )
    return folder, None


def libritts(folder):
    for n, who, text, pcm in each("19", "26"):
        chapter, name = folder / f"dev-clean/{who}/5", f"{who}_5_00000{n}_000000"
        write(chapter / f"{name}.wav", sound(pcm))
        write(chapter / f"{name}.normalized.txt", text)
        write(chapter / f"{name}.original.txt", text.upper())
        for kind, rest in {"trans": f"{text.upper()}\t{text}", "book": "9.5"}.items():
            with open(chapter / f"{who}_5.{kind}.tsv", "a", encoding="utf-8") as table:
                print(name, rest, sep="\t", file=table)
    return folder / "dev-clean", ("19", "26")


def vctk(folder, audio="wav48/{who}/{name}.wav"):
    for n, who, text, pcm in each("p301", "p302"):
        name = f"{who}_00{n}"
        write(folder / audio.format(who=who, name=name), sound(pcm, audio.rpartition(".")[2]))
        write(folder / f"txt/{who}/{name}.txt", text + "\n")
    prefix = "p" * ("mic" in audio)
    rows = ["ID AGE GENDER ACCENTS REGION", *(f"{prefix}{n} 20 F Irish Cork" for n in (301, 302))]
    lines(folder / "speaker-info.txt", rows)
    return folder, ("p301", "p302")


def vctk_092(folder):
    return vctk(folder, "wav48_silence_trimmed/{who}/{name}_mic2.flac")


def timit(folder, with_copies=False):
    for part, speakers in {"TRAIN": ("FCJX0", "MDQX1"), "TEST": ("FAKS0", "MDAB0")}.items():
        for n, who, text, pcm in each(*speakers):
            stem = folder / f"data/{part}/DR1/{who}/SX{n % 2}"
            write(stem.with_suffix(".WAV"), sound(pcm, "sph"))
            for ending, label in {".TXT": text, ".WRD": "word", ".PHN": "h#"}.items():
                write(stem.with_suffix(ending), f"0 {len(pcm)} {label}\n")
            if with_copies:
                write(stem.with_suffix(".WAV.wav"), sound(pcm))
    return folder / "data/TRAIN", ("FCJX0", "MDQX1")


def mls(folder):
    root, names = folder / "mls_dutch", [f"{who}_8_00000{n}" for n, who, _, _ in each("3", "4")]
    lines(root / "metainfo.txt", ["3 | F | dev", "4 | M | dev"])
    for part in ("train", "dev", "test"):
        for n, who, _, pcm in each("3", "4"):
            write(root / f"{part}/audio/{who}/8/{names[n]}.flac", sound(pcm, "flac"))
        lines(root / part / "transcripts.txt", map("{}\t{}".format, names, TEXTS))
        lines(root / part / "segments.txt", (f"{name}\tbook.mp3\t1.5\t2.5" for name in names))
    return root / "dev", ("3", "4")


def aishell(folder):
    root, names = folder / "data_aishell", []
    for n, who, _, pcm in each("S0002", "S0003"):
        names.append(f"BAC009{who}W012{n}")
        write(root / f"wav/train/{who}/{names[n]}.wav", sound(pcm))
    lines(root / "transcript/aishell_transcript_v0.8.txt", map("{} {}".format, names, TEXTS))
    return root, ("S0002", "S0003")


def cmu_arctic(folder):
    for number, who in enumerate(("awb", "slt")):
        root, own = folder / f"cmu_us_{who}_arctic", each()[2 * number :][:2]
        for n, _, _, pcm in own:
            write(root / f"wav/arctic_a000{n % 2}.wav", sound(pcm))
        lines(root / "etc/txt.done.data", (f'( arctic_a000{n % 2} "{t}" )' for n, _, t, _ in own))
    return folder, ("awb", "slt")


def fleurs(folder):
    rows = []
    for n, _, text, pcm in each():
        write(folder / f"audio/dev/9{n}.wav", sound(pcm))
        write(folder / f"audio/test/9{n}.wav", sound(pcm[:99]))
        letters = " ".join(text.replace(" ", "|")) + " |"
        rows.append(f"7\t9{n}.wav\t{text.title()}.\t{text}\t{letters}\t{len(pcm)}\tMALE")
    return lines(folder / "dev.tsv", rows), None


def voxpopuli(folder):
    for n, _, _, pcm in each():
        write(folder / f"2019/2019-PLENARY_10:0{n}.flac", sound(pcm, "flac"))
    rows = (f"2019-PLENARY_10:0{n}\t{t.title()}\t{t}\t{who}" for n, who, t, _ in each())
    return lines(folder / "asr_dev.tsv", ["id\traw_text\tnormalized_text\tspeaker_id", *rows]), "ab"


def common_voice(folder):
    for n, _, _, pcm in each():
        write(folder / f"clips/cv_{n}.wav", sound(pcm))
    lines(folder / "clip_durations.tsv", ["clip\tduration[ms]"])
    rows = (f"{who}\tcv_{n}.wav\t{text}" for n, who, text, _ in each())
    lines(folder / "train.tsv", ["client_id\tpath\tsentence", *rows])
    return folder, "ab"


def file_list(template, speakers=None):
    def layout(folder):
        for n, _, _, pcm in each():
            write(folder / f"wavs/u{n}.wav", sound(pcm))
        rows = (template.format(n=n, who=who, text=text) for n, who, text, _ in each("0", "1"))
        return lines(folder / "filelists/all.txt", rows), speakers

    return layout


def tedlium(folder):
    root = folder / "legacy/dev"
    for number, talk in enumerate(("Ann_2009", "Bo_2010")):
        write(root / f"sph/{talk}.sph", recording(number, "sph"))
        gap = f"{talk} 1 inter_segment_gap 0 0.2 <o,,unknown> ignore_time_segment_in_scoring"
        rows = (f"{talk} 1 {talk} {a} {b} <o,f0,male> {text}" for a, b, text in timed(number))
        lines(root / f"stm/{talk}.stm", [gap, *rows])
    return root, ("Ann_2009", "Bo_2010")


def ami(folder):
    rows = []
    for number, who in enumerate("ab"):
        write(folder / f"amicorpus/M{number}/audio/M{number}.Mix-Headset.wav", recording(number))
        for start, stop, _ in timed(number):
            rows.append(f"SPEAKER M{number} 1 {start} {stop - start:.3f} <NA> <NA> {who} <NA> <NA>")
    return lines(folder / "dev.rttm", rows), "ab"


def ctm(folder):
    rows = []
    for number in range(2):
        write(folder / f"r{number}.wav", recording(number))
        for start, stop, text in timed(number):
            rows.append(f"r{number} 1 {start} {stop - start:.2f} {text.split()[0]} 0.9")
    return lines(folder / "words.ctm", rows), None


def per_recording(ending, content, speakers=None, glob=False):
    def layout(folder):
        for number in range(2):
            write(folder / f"audio/r{number}.wav", recording(number))
            write(folder / f"notes/r{number}.{ending}", content(timed(number), "ab"[number]))
        return folder / f"notes/*.{ending}" if glob else folder, speakers

    return layout


def srt(spans, _):
    cues = (
        f"{n}\n00:00:{a:06.3f} --> 00:00:{b:06.3f}\n".replace(".", ",")
        + "<i>{}</i>\n{}\n".format(*text.split(" ", 1))
        for n, (a, b, text) in enumerate(spans, 1)
    )
    return "\n".join(cues)


def vtt(spans, who):
    cues = (f"00:{a:06.3f} --> 00:{b:06.3f} align:start\n<v {who}>{t}\n" for a, b, t in spans)
    return "\n".join(["WEBVTT\nKind: captions\n", "NOTE made up\n", *cues])


def textgrid(spans, _):
    intervals = [(0, spans[0][0], ""), *spans]
    rows = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", "xmax = 2"]
    rows += ["tiers? <exists>", "size = 1", "item []:", "item [1]:", 'class = "IntervalTier"']
    rows += ['name = "said"', "xmin = 0", "xmax = 2", f"intervals: size = {len(intervals)}"]
    for n, (start, stop, text) in enumerate(intervals, 1):
        rows += [f"intervals [{n}]:", f"xmin = {start}", f"xmax = {stop}", f'text = "{text}"']
    return "\n".join(rows) + "\n"


def whisper(spans, _):
    segments = [
        {"id": n, "seek": 0, "start": start, "end": stop, "text": f" {text}", "tokens": [50364]}
        for n, (start, stop, text) in enumerate(spans)
    ]
    return json.dumps({"text": "all of it", "segments": segments, "language": "en"})


def wenetspeech(folder, text="text"):
    audios = []
    for number in range(2):
        write(folder / f"audio/Y{number}.flac", recording(number, "flac"))
        segments = [
            {"sid": f"Y{number}_S{n}", "begin_time": a, "end_time": b, text: t, "subsets": ["M"]}
            for n, (a, b, t) in enumerate(timed(number))
        ]
        path = f"audio/Y{number}.flac"
        audios.append({"aid": f"Y{number}", "duration": 2.0, "path": path, "segments": segments})
    content = json.dumps({"dataset": "made up", "audios": audios, "version": 1}, indent=1)
    return write(folder / "WenetSpeech.json", content), None


def voxceleb(folder):
    for n, who, _, pcm in each("id10001", "id10002"):
        write(folder / f"wav/{who}/video-_000{n}/00001.wav", sound(pcm))
    return folder / "wav", ("id10001", "id10002")


def speech_commands(folder):
    for n, who, _, pcm in each("00f0204f", "1ab2c3d4"):
        write(folder / f"{('go', 'up')[n % 2]}/{who}_nohash_0.wav", sound(pcm))
    write(folder / "_background_noise_/tap.wav", sound(samples(99)))
    return folder, ("00f0204f", "1ab2c3d4")


def nemo_text_files(folder):
    for n, _, text, pcm in each():
        write(folder / f"{n}.wav", sound(pcm))
        write(folder / f"said/{n}.txt", text)
    rows = ({"audio_filepath": f"{n}.wav", "text_filepath": f"said/{n}.txt"} for n in range(4))
    return write(folder / "dev.json", json_lines(rows)), None


def nemo_tarred(folder):
    rows = []
    for number in range(2):
        write(folder / f"audio_{number}.tar", tar([(f"_r{number}.wav", recording(number))]))
        for further, (start, stop, text) in zip(("", "-sub1"), timed(number), strict=True):
            span = {"offset": start, "duration": round(stop - start, 6), "shard_id": number}
            rows.append({"audio_filepath": f"_r{number}{further}.wav", "text": text, **span})
    write(folder / "tarred_audio_manifest.json", json_lines(rows))
    return folder, None


def wenet(folder):
    for n, _, _, pcm in each():
        write(folder / f"{n}.wav", sound(pcm))
    rows = ({"key": f"k{n}", "wav": f"{n}.wav", "txt": text} for n, _, text, _ in each())
    return write(folder / "data.list", json_lines(rows)), None


def wenet_shards(folder):
    for n, _, text, pcm in each():
        members = [(f"k_0.{n}.txt", text.encode()), (f"k_0.{n}.wav", sound(pcm))]
        write(folder / f"shards/{n}.tar", tar(members))
    return lines(folder / "data.list", (f"shards/{n}.tar" for n in range(4))), None


def espnet(folder):
    archive, places = b"", []
    for n, _, _, pcm in each():
        content = sound(pcm, "flac")
        archive += f"u{n} ".encode()
        places.append(f"u{n} data.ark:{len(archive)}")
        archive += b"AUDIO\2" + len(content).to_bytes(2, "little") + content
    write(folder / "data.ark", archive)
    lines(folder / "text", (f"u{n} {text}" for n, _, text, _ in each()))
    return lines(folder / "wav.scp", places).parent, None


def hub_table(folder):
    """Sentence numbers as ids, and audio that is embedded in some rows and a path in others."""
    rows = []
    for n, who, text, pcm in each():
        path = write(folder / f"{n}.wav", sound(pcm))
        audio = {"bytes": path.read_bytes() if n != 1 else None, "path": path.name}
        rows.append({"id": n // 2, "audio": audio, "text_normalized": text, "speaker_id": who})
    return pa.Table.from_pylist(rows)


def hub_parquet(folder):
    pq.write_table(hub_table(folder), folder / "train-0.parquet", row_group_size=2)
    return folder / "train-0.parquet", "ab"


def hf_saved(folder):
    table = hub_table(folder / "train").drop_columns("id")
    with pa.ipc.new_stream(folder / "train/data-0.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    write(folder / "train/state.json", json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    return folder / "train", "ab"


LAYOUTS = {
    **{
        layout.__name__: layout
        for layout in (
            *(ljspeech, libritts, vctk, vctk_092, timit, mls, aishell, cmu_arctic, fleurs),
            *(voxpopuli, common_voice, tedlium, ami, ctm, wenetspeech, voxceleb, speech_commands),
            *(nemo_text_files, nemo_tarred, wenet, wenet_shards, espnet, hub_parquet, hf_saved),
        )
    },
    "timit with copies": lambda folder: timit(folder, with_copies=True),
    "gigaspeech": lambda folder: wenetspeech(folder, "text_tn"),
    "gigaspeech folder": lambda folder: (wenetspeech(folder, "text_tn")[0].parent, None),
    "path|text": file_list("wavs/u{n}.wav|{text}"),
    "path|speaker|text": file_list("wavs/u{n}.wav|{who}|{text}", "01"),
    "path|text|speaker": file_list("../wavs/u{n}.wav|{text}|{who}", "01"),
    "speaker,path,text": file_list('{who},u{n}.wav,"{text}"', "01"),
    "id text": file_list("u{n} {text}"),
    "srt": per_recording("en.srt", srt),
    "vtt": per_recording("vtt", vtt, "ab"),
    "textgrid": per_recording("TextGrid", textgrid, glob=True),
    "whisper": per_recording("json", whisper),
    "whisper files": per_recording("json", whisper, glob=True),
}
OTHER_TEXTS = {"ami": None, "voxceleb": None, "speech_commands": None}
OTHER_TEXTS["ctm"] = [text.split()[0] for text in TEXTS]
