"""Texts, sets and sparse vectors as terms: 64-bit keys that depend on the value alone.

The rules for text are in docs/method.md, under "Terms". Stored models rely on them.
"""

import unicodedata
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

SPACE, POINT, COMMA = map(ord, " .,")
CODE_BITS = 21  # a code point's, so that a trigram is its own key
SHORTEST_BARE_WORD = 3  # a word keeps its punctuation if fewer characters than this would be left
EMPHASIS = 1.5  # the factor on a term that has a digit or begins a word
BLOCK_BYTES = 1 << 18  # texts are split in blocks of about this size, whose arrays stay in the cache

# Ranges of code points, each with its last.
ACCENTS = (
    (0x0300, 0x036F),  # Latin, Greek and Cyrillic. The marks of Indic scripts and Thai are vowels, and stay.
    (0x0591, 0x05BD),  # Hebrew
    (0x064B, 0x065F),  # Arabic
    (0xFE00, 0xFE0F),  # variation selectors
)
UNSPACED_SCRIPTS = (
    (0x0E00, 0x0EFF),  # Thai and Lao
    (0x1000, 0x109F),  # Burmese
    (0x1780, 0x17FF),  # Khmer
    (0x2600, 0x27BF),  # older emoji
    (0x3040, 0x9FFF),  # Japanese and Chinese
    (0x1F000, 0x3FFFF),  # emoji, and rare Chinese characters
)
# Letters that people type without their stroke or ligature, and that Unicode does not decompose.
PLAIN_LETTERS = str.maketrans({"đ": "d", "ħ": "h", "ı": "i", "ł": "l", "ø": "o", "æ": "ae", "œ": "oe"})
LETTER, PUNCTUATION, UNSPACED, BLANK = range(4)


class Terms(NamedTuple):
    """Row i has keys[offsets[i]:offsets[i + 1]], each once, in ascending order. NULL or a blank has none."""

    offsets: np.ndarray  # int64
    keys: np.ndarray  # uint64
    values: np.ndarray  # float64: a sparse vector's values, or a factor on each term's weight; empty when all are 1


def of_texts(array: pa.Array) -> Terms:
    """The trigrams of each text's words, or their pairs of characters in a script without spaces, with factors."""
    texts = array.cast(pa.large_string()).fill_null("")
    ends = np.cumsum(pc.binary_length(texts).to_numpy() + 1)
    starts = np.flatnonzero(np.diff(ends // BLOCK_BYTES, prepend=-1))
    blocks = [_of_block(texts[start:stop]) for start, stop in pairwise([*starts, len(texts)])]
    counts = np.concatenate([[0], *(np.diff(block.offsets) for block in blocks)])
    keys = np.concatenate([np.empty(0, np.uint64), *(block.keys for block in blocks)])
    factors = np.concatenate([np.empty(0), *(block.values for block in blocks)])
    return Terms(np.cumsum(counts), keys, factors)


def of_sets(array: pa.Array) -> Terms:
    """The elements of lists of text or of integers, as they are written. NULL elements are left out."""
    elements, rows = _flattened(array)
    known = elements.is_valid().to_numpy(zero_copy_only=False)
    offsets, vocabulary, indices = _distinct(rows[known], _keys_of(elements.drop_null()), len(array))
    return Terms(offsets, vocabulary.take(indices), np.empty(0))


def of_maps(array: pa.Array) -> Terms:
    """The entries of MAPs to numbers. Zeros are left out, and a NULL number is NaN."""
    entry = pa.struct([array.type.key_field, array.type.item_field])
    entries, rows = _flattened(array.cast(pa.list_(entry)))
    names, numbers = entries.flatten()
    values = numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    kept = values != 0
    rows, keys, values = rows[kept], _keys_of(names)[kept], values[kept]
    order = np.argsort(_packed(rows, keys)[0])
    return Terms(_offsets(rows, len(array)), keys[order], values[order])


def rarity(examples_with_term: np.ndarray, examples: int) -> np.ndarray:
    """The weight of a text's term: its smoothed inverse document frequency."""
    return np.log((1 + examples) / (1 + examples_with_term)) + 1


def _of_block(texts: pa.Array) -> Terms:
    codes, kinds, rows = _without_punctuation(*_folded(texts))
    codes = codes.astype(np.uint64)
    pairs = codes[:-1] << CODE_BITS | codes[1:]
    trigrams = pairs[:-1] << CODE_BITS | codes[2:]
    unspaced = kinds == UNSPACED
    is_pair = unspaced[:-1] | unspaced[1:]
    is_trigram = (kinds[1:-1] != BLANK) & ~is_pair[:-1] & ~is_pair[1:]
    offsets, vocabulary, indices = _distinct(
        np.concatenate([rows[1:-1][is_trigram], rows[1:][is_pair]]),
        np.concatenate([trigrams[is_trigram], pairs[is_pair]]),
        len(texts),
    )
    return Terms(offsets, vocabulary.take(indices), _factors(vocabulary).take(indices))


def _factors(keys: np.ndarray) -> np.ndarray:
    """Numbers tell models and years apart, and a word's beginning outlasts its inflections and abbreviations."""
    codes = np.array([keys >> shift & (1 << CODE_BITS) - 1 for shift in (2 * CODE_BITS, CODE_BITS, 0)])
    has_digit = _are_digits(codes).any(axis=0)
    return np.where(has_digit | (codes[0] == SPACE), EMPHASIS, 1.0)


def _are_digits(codes: np.ndarray) -> np.ndarray:
    return (codes >= ord("0")) & (codes <= ord("9"))


def _folded(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The code point, kind and row of each folded character. Every text has a space on either side."""
    codes = _code_points(f" {'  '.join(texts.to_numpy(zero_copy_only=False))} ")
    rows = np.repeat(np.arange(len(texts), dtype=np.int32), pc.utf8_length(texts).to_numpy() + 2)

    # Python folds each distinct character, into none, one or several, and NumPy puts those in its places.
    encoded = pa.array(codes).dictionary_encode()
    folded = [_fold(chr(code)) for code in encoded.dictionary.to_pylist()]
    alphabet = "".join(folded)
    which = encoded.indices.to_numpy()
    sizes = np.array(list(map(len, folded)))
    if (sizes != 1).any():
        counts = sizes[which]
        rows = np.repeat(rows, counts)
        which = np.repeat(np.cumsum(sizes)[which] - np.cumsum(counts), counts) + np.arange(len(rows))
    return _code_points(alphabet).take(which), np.array(list(map(_kind, alphabet)), np.uint8).take(which), rows


def _without_punctuation(
    codes: np.ndarray, kinds: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    marks, spaces = np.flatnonzero(kinds == PUNCTUATION), np.flatnonzero(kinds == BLANK)
    words = np.searchsorted(spaces, marks) - 1
    left = np.diff(spaces)[words] - 1 - np.bincount(words)[words]
    kept = np.ones(len(codes), bool)
    kept[marks[left >= SHORTEST_BARE_WORD]] = False
    # A point or a comma counts only between digits, where it tells 1.25 from 12.5. Co. is Co, and J.P. is JP.
    points, codes = marks[np.isin(codes[marks], (POINT, COMMA))], codes.copy()
    kept[points], codes[points] = _are_digits(codes[points - 1]) & _are_digits(codes[points + 1]), POINT
    return codes[kept], kinds[kept], rows[kept]


@cache
def _fold(character: str) -> str:
    """A character in lower case, without accents. White space is a space, and what does not print is nothing."""
    if character.isspace():
        return " "
    if (category := unicodedata.category(character)) in ("Cc", "Cf"):
        return ""
    if category == "Sk":  # an accent that stands alone, as for an apostrophe, would decompose to a space
        return character
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(part for part in parts if not _is_in(ACCENTS, part)).translate(PLAIN_LETTERS)


@cache
def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if character == " ":
        return BLANK
    if _is_in(UNSPACED_SCRIPTS, character) and not category.startswith("P"):
        return UNSPACED
    return PUNCTUATION if category.startswith(("P", "S")) else LETTER


def _is_in(ranges: tuple[tuple[int, int], ...], character: str) -> bool:
    return any(first <= ord(character) <= last for first, last in ranges)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _flattened(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The lists' elements, and the row of each."""
    sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lists.flatten(), np.repeat(np.arange(len(lists)), sizes)


def _keys_of(elements: pa.Array) -> np.ndarray:
    """The hash of each element's text, so that 10 and '10' are one term, as they are one category."""
    encoded = (elements if pa.types.is_integer(elements.type) else elements.cast(pa.large_string())).dictionary_encode()
    return _hashes(encoded.dictionary.cast(pa.large_string()))[encoded.indices.to_numpy()]


def _hashes(texts: pa.Array) -> np.ndarray:
    """Tabulation hashing: the sum of a pseudo-random number for each byte in its position."""
    sizes = pc.binary_length(texts).to_numpy()
    ends = np.cumsum(sizes)
    data = np.frombuffer("".join(texts.to_numpy(zero_copy_only=False)).encode(), np.uint8)
    positions = np.arange(len(data)) - np.repeat(ends - sizes, sizes)
    sums = np.cumulative_sum(mixed(positions.astype(np.uint64) << 8 | data), include_initial=True)
    return mixed(sums[ends] - sums[ends - sizes])


def mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    numbers = numbers + 0x9E3779B97F4A7C15
    numbers = (numbers ^ numbers >> 30) * 0xBF58476D1CE4E5B9
    numbers = (numbers ^ numbers >> 27) * 0x94D049BB133111EB
    return numbers ^ numbers >> 31


def _packed(rows: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One integer for each (row, key) that sorts as they do, and the keys that its low 32 bits stand for."""
    encoded = pa.array(keys).dictionary_encode()
    vocabulary, ranks = np.unique(encoded.dictionary.to_numpy(), return_inverse=True)
    return rows.astype(np.int64) << 32 | ranks.take(encoded.indices.to_numpy()), vocabulary


def _distinct(rows: np.ndarray, keys: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows' offsets, the sorted vocabulary, and each row's distinct keys as ascending indices into it."""
    packed, vocabulary = _packed(rows, keys)
    packed.sort()
    packed = packed[np.diff(packed, prepend=-1) != 0]
    return _offsets(packed >> 32, row_count), vocabulary, packed & 0xFFFFFFFF


def _offsets(ascending_rows: np.ndarray, row_count: int) -> np.ndarray:
    return np.searchsorted(ascending_rows, np.arange(row_count + 1))
