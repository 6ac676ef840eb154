"""Recordings made on the spot."""

import io

import numpy as np
import soundfile


def voice(count, seed=0, channels=None):
    """int16 noise with a falling spectrum and a changing level, unlike itself at any shift."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((count + 7, channels or 1))
    smooth = sum(noise[shift : shift + count] for shift in range(8))
    level = 1.1 + np.sin(np.arange(count) / 900)[:, None]
    samples = (smooth * level * 700).astype(np.int16)
    return samples if channels else samples[:, 0]


def encoded(samples, rate, format, subtype=None, **options):
    file = io.BytesIO()
    if subtype in ("FLOAT", "DOUBLE") and samples.dtype == np.int16:
        samples = samples / 32768
    soundfile.write(file, samples, rate, subtype, format=format, **options)
    return file.getvalue()


def through_ffmpeg(
    samples, rate, container, codec, options=None, codec_options=None, **codec_settings
):
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options or {}) as output:
        stream = output.add_stream(codec, rate=rate, layout="mono", options=codec_options or {})
        for name, value in codec_settings.items():
            setattr(stream.codec_context, name, value)
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def copied(content, container, options=None, shift=0):
    """As `ffmpeg -c copy` writes it, with the timestamps moved by `shift` of their units."""
    import av

    file = io.BytesIO()
    with (
        av.open(io.BytesIO(content)) as source,
        av.open(file, "w", format=container, options=options or {}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet in (packet for packet in source.demux(audio=0) if packet.size):
            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
            output.mux(packet)
    return file.getvalue()


def by_ffmpeg(place):
    import av

    with av.open(place) as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


def piped_flac(samples, rate):
    content = bytearray(encoded(samples, rate, "FLAC"))
    content[21] &= 0xF0
    content[22:42] = bytes(20)
    return bytes(content)


def write_corpus(folder, count, rate=8000, suffix="wav", seconds=(0.2, 1.0), seed=0):
    """A CSV manifest and its recordings. Returns the manifest and each id's float samples."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, lines, truth = np.random.default_rng(seed), ["id,wav,text,speaker"], {}
    for number in range(count):
        name = f"utt{number:03d}"
        samples = voice(int(rng.uniform(*seconds) * rate), seed + number)
        soundfile.write(folder / f"{name}.{suffix}", samples, rate)
        truth[name] = (samples / 32768).astype(np.float32)
        lines.append(f"{name},{name}.{suffix},says {number} é,s{number % 3}")
    (folder / "all.csv").write_text("\n".join(lines), encoding="utf-8")
    return folder / "all.csv", truth
