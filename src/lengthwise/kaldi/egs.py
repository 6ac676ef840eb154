"""nnet3 examples: named matrices whose rows have indexes."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lengthwise.errors import ConfigError, CorpusError
from lengthwise.kaldi.arrays import Array, as_array, scan_binary, scan_bracketed, scan_mode
from lengthwise.kaldi.compressed import CompressedMatrix
from lengthwise.kaldi.files import File, PathLike, scanning
from lengthwise.kaldi.index_io import scan_index_vector, write_index_vector
from lengthwise.kaldi.indexes import Indexes, IndexVector
from lengthwise.kaldi.locations import scp_entries
from lengthwise.kaldi.rows import from_rows
from lengthwise.kaldi.scanner import Scanner, shown, sized_int
from lengthwise.kaldi.sparse import SparseMatrix, encode_sparse, scan_sparse
from lengthwise.kaldi.tables import (
    Items,
    archives_for,
    checked_token,
    encode_matrix,
    is_scp,
    scan_key,
    without_specifier,
    write_table,
)

if TYPE_CHECKING:
    from lengthwise.padded import PaddedData

Matrix = Array | CompressedMatrix | SparseMatrix


@dataclass(init=False, eq=False)
class NnetIo:
    """One input or output of an example. An example is a dictionary of these, by name.

    Args:
        features: A dense matrix or tensor, a `CompressedMatrix` or a `SparseMatrix`.
        indexes: One for each of its rows. `NnetIo(*to_rows(padded))` gives both.

    Attributes:
        features: The matrix, in the form in which it was stored.
        indexes: An `IndexVector`, with an index for each row.
    """

    features: Matrix
    indexes: IndexVector

    def __init__(self, features: Any, indexes: Indexes) -> None:
        if not isinstance(features, CompressedMatrix | SparseMatrix):
            features = as_array(features, "The matrix of an NnetIo")
        self.features, self.indexes = features, IndexVector(indexes)
        if len(features.shape) != 2 or features.shape[0] != len(self.indexes):
            raise ConfigError(
                f"An NnetIo needs a matrix with a row for each of its {len(self.indexes)} indexes, "
                f"but got shape {features.shape}. For labels, use SparseMatrix.from_labels."
            )

    def dense(self) -> Array:
        """The rows as a dense matrix, however they are stored."""
        return self.features if isinstance(self.features, np.ndarray) else self.features.dense()

    def to_padded(self, **options: Any) -> PaddedData:
        """The rows as batch × time × size, with counts. The options are those of `from_rows`."""
        return from_rows(self.dense(), self.indexes, **options)

    def to_padded_labels(self, **options: Any) -> tuple[PaddedData, PaddedData]:
        """The int64 labels and the weights, batch × time, of sparse rows with one value each."""
        matrix = self.features
        if not isinstance(matrix, SparseMatrix) or (np.diff(matrix.starts) != 1).any():
            raise ConfigError(
                "Labels come from a sparse matrix with one value in each row. For posteriors or "
                "dense targets, use to_padded."
            )
        labels = from_rows(matrix.columns.astype(np.int64), self.indexes, **options)
        return labels, from_rows(matrix.values, self.indexes, **options)


def read_egs(
    source: File, *, root: PathLike | None = None, allow_commands: bool = False
) -> Iterator[tuple[str, dict[str, NnetIo]]]:
    """Each key with its example, single or merged: the inputs and outputs by name, in order.

    Args:
        source: An archive (binary or text, maybe gzipped), a byte stream, a command that ends
            in `|`, or an scp file, known by `.scp` or `scp:`.
        root: Where an scp file's relative paths start; see `read_scp`.
        allow_commands: Whether commands may run.

    Yields:
        Pairs of a key and a dictionary of `NnetIo`.

    Raises:
        KaldiFormatError: For damaged data, or chain examples.
    """
    name = without_specifier(source)
    if not is_scp(source):
        with scanning(name, allow_commands) as scanner:
            while (key := scan_key(scanner)) is not None:
                yield key, _scan_example(scanner)
        return
    archives = archives_for(name, root, allow_commands)
    for key, location, line in scp_entries(name, root, allow_commands):
        if location.part is not None:
            raise CorpusError(
                f"{name}, line {line}: an example has no rows to range over. Remove it."
            )
        yield key, archives.read(location, key, _scan_example)


def write_egs(
    target: File,
    examples: Items[Mapping[str, NnetIo]],
    binary: bool = True,
    *,
    scp: PathLike | None = None,
    compress: bool = False,
) -> None:
    """Write examples. What `read_egs` gave is written with the bytes it had, compressed or not.

    Args:
        target: A path, gzipped if it ends in `.gz`, or a byte stream.
        examples: A mapping or pairs, from keys to dictionaries of `NnetIo`.
        binary: False for Kaldi's text form.
        scp: Also write this scp file.
        compress: Compress dense matrices, lossily. Sparse ones stay as they are.

    Raises:
        ConfigError: If a key or name has a space, or an example is not a dictionary of `NnetIo`.
    """
    write_table(target, examples, binary, scp, lambda key, eg: _encode(key, eg, binary, compress))


def _encode(key: str, example: Mapping[str, NnetIo], binary: bool, compress: bool) -> bytes:
    parts = list(example.values()) if isinstance(example, Mapping) else []
    if not parts or not all(isinstance(part, NnetIo) for part in parts):
        raise ConfigError(f"Example {key!r} must be a dictionary of at least one NnetIo, by name.")
    out = io.BytesIO()
    out.write(b"<Nnet3Eg> <NumIo> " + (sized_int(len(parts)) if binary else b"%d " % len(parts)))
    for name, given in example.items():
        part = NnetIo(given.features, given.indexes)  # Either may have been replaced.
        out.write(b"<NnetIo> " + checked_token(name))
        write_index_vector(out, part.indexes, binary)
        if isinstance(part.features, SparseMatrix):
            out.write(encode_sparse(part.features, binary))
        else:
            out.write(encode_matrix(part.features, f"{name!r} of {key!r}", binary, compress))
        out.write(b"</NnetIo> ")
    return out.getvalue() + b"</Nnet3Eg> "


def _scan_example(scanner: Scanner) -> dict[str, NnetIo]:
    binary = scan_mode(scanner)
    if scanner.peek(14) == b"<Nnet3ChainEg>":
        raise scanner.error("this is a chain example", remedy="Only plain nnet3 examples are read.")
    scanner.expect(b"<Nnet3Eg>")
    scanner.expect(b"<NumIo>")
    example: dict[str, NnetIo] = {}
    for _ in range(scanner.size(binary, "the number of inputs and outputs")):
        scanner.expect(b"<NnetIo>")
        start = scanner.offset
        found = scanner.word("the name of an input or output")
        name = found.decode(errors="replace")
        if name in example or not name.isprintable() or "\ufffd" in name:
            raise scanner.error(f"expected a new name but found {shown(found)}", start)
        example[name] = _scan_io(scanner, binary)
        scanner.expect(b"</NnetIo>")
    scanner.expect(b"</Nnet3Eg>")
    return example


def _scan_io(scanner: Scanner, binary: bool) -> NnetIo:
    indexes = scan_index_vector(scanner, binary)
    if not binary:
        scanner.skip_space()
    start = scanner.offset
    matrix: Matrix
    if scanner.peek(1) == (b"S" if binary else b"r"):
        matrix = scan_sparse(scanner, binary)
    elif binary:
        matrix = scan_binary(scanner)
    else:
        matrix = scan_bracketed(scanner, np.float32)
        matrix = np.atleast_2d(matrix) if matrix.size else matrix.reshape(0, 0)
    if len(matrix.shape) != 2 or matrix.shape[0] != len(indexes):
        raise scanner.error(f"{len(indexes)} indexes name a matrix of shape {matrix.shape}", start)
    return NnetIo(matrix, indexes)
