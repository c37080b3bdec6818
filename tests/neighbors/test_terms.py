"""Terms, against the manual's rules in plain Python."""

import random
import re
import string
import unicodedata
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfTransformer

from knnsql.neighbors import terms

UNSPACED = "北京大学東タワー🍕🍔☕"
PUNCTUATION = string.punctuation + "«»。"
ALPHABET = "abcABC019éÜßﬁİ" + "ЖжукЁёй" + UNSPACED + "+-.,'(«»。" + "     \t\n\u00a0\u3000"


def plain_terms(text):
    """Each term's factor, for a text in ALPHABET."""
    folded = "".join(c for c in unicodedata.normalize("NFKD", (text or "").casefold()) if not unicodedata.combining(c))
    found = {}
    for word in folded.split():
        is_short = sum(c not in PUNCTUATION for c in word) < 3
        word = re.sub("[.,]", "", re.sub("(?<=[0-9])[.,](?=[0-9])", "\0", word))
        padded = f" {''.join(c for c in word if is_short or c not in PUNCTUATION).replace('\0', '.')} "
        for term in (padded[i : i + 3] for i in range(len(padded) - 2)):
            if set(term).isdisjoint(UNSPACED):
                found[term] = 1.5 if term[0] == " " or any(map(str.isdigit, term)) else 1
        for term in map("".join, pairwise(padded)):
            if not set(term).isdisjoint(UNSPACED):
                found[term] = 1.5 if any(map(str.isdigit, term)) else 1
    return found


def test_a_point_counts_only_in_a_number():
    assert spelled("Acme Co.", "J.P. Li, Bo", "1,25 l") == spelled("Acme Co", "Bo JP Li", "1.25 l")
    assert len({frozenset(found) for found in spelled("1.25 l", "12.5 l", "125 l")}) == 3


def rows_of(found):
    """Each row as a dict from key to value, once the layout is seen to be right."""
    assert [part.dtype for part in found] == [np.int64, np.uint64, np.float64]
    assert found.offsets[0] == 0 and found.offsets[-1] == len(found.keys)
    keys, values = found.keys.tolist(), found.values.tolist() or [1] * len(found.keys)
    assert all(keys[a:b] == sorted(set(keys[a:b])) for a, b in pairwise(found.offsets))
    return [dict(zip(keys[a:b], values[a:b], strict=True)) for a, b in pairwise(found.offsets)]


def spelled(*texts):
    def term(key):
        return "".join(chr(key >> shift & 0x1FFFFF) for shift in (42, 21, 0)).lstrip("\0")

    rows = rows_of(terms.of_texts(pa.array(texts, pa.string())))
    return [{term(key): factor for key, factor in row.items()} for row in rows]


@pytest.mark.parametrize("block_bytes", [50, terms.BLOCK_BYTES])
def test_texts_agree_with_plain_python(block_bytes, monkeypatch):
    monkeypatch.setattr(terms, "BLOCK_BYTES", block_bytes)
    rng = random.Random(0)
    texts = ["".join(rng.choices(ALPHABET, k=rng.randrange(25))) if rng.random() < 0.9 else None for _ in range(400)]
    assert spelled(*texts) == list(map(plain_terms, texts))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Café-X2", {" ca": 1.5, "caf": 1, "afe": 1, "fex": 1, "ex2": 1.5, "x2 ": 1.5}),
        ("A+ a+", {" a+": 1.5, "a+ ": 1}),
        ("ЁЛКА", {" ел": 1.5, "елк": 1, "лка": 1, "ка ": 1}),
        ("北京大学。", {" 北": 1, "北京": 1, "京大": 1, "大学": 1, "学 ": 1}),
        ("🍕", {" 🍕": 1, "🍕 ": 1}),
        ("कुल", {" कु": 1.5, "कुल": 1, "ुल ": 1}),
    ],
)
def test_terms_by_hand(text, expected):
    assert spelled(text) == [expected]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Łódź", "lodz"),
        ("Straße", "STRASSE"),
        ("ＡＢＣ１", "abc1"),
        ("é", "e\u0301"),
        ("O´Neil’s", "oneils"),
        ("ΟΔΟΣ", "οδός"),
        ("soft\u00adware\0", "software"),
        ("☕\ufe0f", "☕"),
        ("mill old", " old\tmill "),
    ],
)
def test_two_spellings_have_the_same_terms(one, other):
    first, second = spelled(one, other)
    assert first and first == second


def test_blanks_have_no_terms():
    assert spelled(None, "", " \t\n", "\u200b", "\u0301") == [{}] * 5
    assert spelled() == []


def test_a_megabyte_of_text():
    text = "".join(random.Random(0).choices("abcdeжук1 ", k=1000))
    assert spelled("before", f"{text} " * 1000, "after") == list(map(plain_terms, ["before", text, "after"]))


def test_any_arrow_form_of_text_has_the_same_terms():
    texts = pa.array(["left out", "old mill", None, "жук"])
    expected = rows_of(terms.of_texts(texts))[1:]
    for form in (texts, texts.cast(pa.large_string()), texts.cast(pa.string_view()), texts.dictionary_encode()):
        assert rows_of(terms.of_texts(form[1:])) == expected


@pytest.mark.parametrize(
    "elements", [["", "a", "A", "ab", "ba", "a\0", "жук", "🍕", "x" * 300, None], [0, 1, -1, 2**62, -(2**63), None]]
)
def test_sets_share_the_keys_of_the_elements_that_they_share(elements):
    rng = random.Random(0)
    lists = [rng.choices(elements, k=rng.randrange(6)) for _ in range(30)] + [None, []]
    expected = [set(row or ()) - {None} for row in lists]
    array = pa.array(lists)
    # In two batches, as examples and queries are.
    rows = rows_of(terms.of_sets(array[:10])) + rows_of(terms.of_sets(array[10:]))
    shared = [[len(a.keys() & b.keys()) for b in rows] for a in rows]
    assert shared == [[len(a & b) for b in expected] for a in expected]


@pytest.mark.parametrize("element", [pa.string(), pa.int32()])
def test_sets_with_no_elements(element):
    assert rows_of(terms.of_sets(pa.array([None, [], [None]], pa.list_(element)))) == [{}] * 3


def test_maps_keep_each_value_with_its_key():
    maps = pa.array([{9: 9}, {7: 1.5, 2: -3, 4: 0}, None, {}, {2: 8}], pa.map_(pa.int32(), pa.float32()))
    two, seven = terms.of_sets(pa.array([["2"], ["7"]])).keys.tolist()
    assert rows_of(terms.of_maps(maps[1:])) == [{two: -3, seven: 1.5}, {}, {}, {two: 8}]
    assert rows_of(terms.of_maps(maps[:0])) == []


def test_maps_with_keys_of_text():
    maps = pa.array([{"tea": 1, "jam": 2}, {"jam": 5}, {"tea": None}], pa.map_(pa.string(), pa.int64()))
    both, jam, gap = rows_of(terms.of_maps(maps))
    [jam_key], [tea_key] = jam, gap
    assert both == {tea_key: 1, jam_key: 2} and jam[jam_key] == 5 and np.isnan(gap[tea_key])


def test_rarity_is_scikit_learns_inverse_document_frequency():
    has_term = np.random.default_rng(0).random((20, 6)) < np.linspace(0, 1, 6)
    assert terms.rarity(has_term.sum(axis=0), 20) == pytest.approx(TfidfTransformer().fit(has_term).idf_)
    assert terms.rarity(np.array([0]), 0) == [1]
