"""What columns are called in the wild. Each list is in order of preference."""

import re
from collections.abc import Iterable

from lengthwise.data.audio import AUDIO_SUFFIXES


def _listed(names: str) -> tuple[str, ...]:
    return tuple(names.split())


ID = _listed("id utt_id utterance_id uttid utt uid")
AUDIO = _listed(
    "wav audio audio_filepath audio_file_path audio_path audio_file audio_filename wav_path"
    " wav_file wav_filename path file_name filename filepath file_path file"
)
TEXT = _listed("text wrd words transcript transcription sentence tgt_text normalized_text")
# These are the text only where there is no other, and keep their own field too.
OTHER_TEXT = _listed(
    "txt text_normalized text_normalised normalised_text text_tn text_norm norm_text transcripts"
    " raw_transcription raw_text text_raw text_original"
)
TEXT_FILE = _listed(
    "text_filepath text_file_path text_path text_file txt_path txt_file transcript_path"
    " transcript_file transcript_filepath"
)
_SPEAKER = _listed("speaker spk_id speaker_id spk client_id")
SPEAKER = (*_SPEAKER, "speaker_name", "speakerid")


def _with_units(*stems: str) -> dict[str, str | None]:
    units = {"": None, "_time": "seconds", "_seconds": "seconds", "_sec": "seconds"}
    units |= {"_s": "seconds", "_ms": "milliseconds", "_sample": "samples", "_samples": "samples"}
    return {stem + suffix: unit for stem in stems for suffix, unit in units.items()}


# Each name with the unit that it implies, if any.
DURATION = _with_units("duration", "length")
START = _with_units("start", "begin", "onset", "offset") | {"offset": "seconds"}
STOP = _with_units("stop", "end")

ROLES = {"id": ID, "wav": AUDIO, "text": TEXT, "duration": DURATION, "start": START, "stop": STOP}
KNOWN = frozenset(name for names in (*ROLES.values(), _SPEAKER) for name in names)

AUDIO_SUFFIX = "|".join(sorted(re.escape(suffix) for suffix in AUDIO_SUFFIXES))
_AUDIO_NAME = re.compile(rf"[^\s*(](?:{AUDIO_SUFFIX})\s*$", re.IGNORECASE)
AUDIO_FOLDER = re.compile(
    r"(wave?|sph|audio|flac|mp3|opus|ogg|clip|recording|sound)(s|files)?(?![a-z])", re.I
)
# The endings of one utterance's transcript.
SIDECARS = (".txt", ".lab", ".normalized.txt", ".TXT", ".LAB", ".wav.txt")
NAMED_FOR_TEXT = re.compile(
    r"(?<![a-z])(trans(?!lat)|te?xt|prompt|script|sentence|content|metadata|line_index)", re.I
)
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|dev(el(opment)?)?|val(id(ation)?)?|eval(uation)?|test(ing)?)(?![a-z])",
    re.IGNORECASE,
)


def canonical(name: str) -> str:
    """A column's name without the case and punctuation that people vary: `Duration (s)`."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def names_audio(value: str) -> bool:
    """Whether a cell or a file name ends as the name of an audio file does."""
    return _AUDIO_NAME.search(value[-32:]) is not None


def first_of(columns: Iterable[str], aliases: Iterable[str]) -> str | None:
    """The column that has the most preferred of these names."""
    known = {canonical(name): name for name in reversed(list(columns))}
    return next((known[alias] for alias in aliases if alias in known), None)


def split_word(name: str) -> str | None:
    """The word by which a file or folder is called a split, such as `dev` in `dev-clean`."""
    word = _SPLIT.search(name)
    return word[1].lower() if word else None


def split_in(path: str) -> str | None:
    """The first part of a relative path that is called as a split is, such as `dev-clean`."""
    return next(filter(split_word, path.split("/")), None)


def is_training(name: str) -> bool | None:
    """What a split's name says, if anything."""
    word = split_word(name)
    return None if word is None else word.startswith("train")
