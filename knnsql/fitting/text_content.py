"""What a column of text really holds. The one test serves features, labels, conditions and joins, from any source.

Compared as equal or different, '41' would be as far from '42' as from '90'. Left out as an identifier, it would not
count at all. So text that holds numbers or dates is either read as such or refused.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from knnsql.errors import Error, listed
from knnsql.store.files.inference.shapes import DATES, MARKS, MISSING, SHORT_DATES, looks_like_number, shape_of
from knnsql.store.quoting import sql

type Kind = Literal["words", "numbers", "amounts", "lists", "several numbers", "dates", "times"]

# Text with at most this many values that repeat, such as '36 months' or '4G', is a category. So is a number label.
MOST_CLASSES = 20
# Unique integers are "nearly consecutive" when their range is at most this times their count.
IDENTIFIER_SPREAD = 1.25
# Amounts share a few units, while street addresses and seat numbers such as 12A have many.
MOST_UNITS = 4

_NUMBER = re.compile(r"\d+(?:[.,'’ ]\d{3}(?!\d))*(?:[.,]\d+)?(?:e[-+]\d+)?")
_CURRENCY = r"[A-Z]{0,2}[$¢-¥₠-₿฿]|USD|EUR|GBP|JPY|CNY|RMB|INR|RUB|CHF|CAD|AUD|BRL|SEK|NOK|DKK|PLN|Rs\.?|Rp\.?|RM|kr\.?"
# These three match a text's form, which has # for each number. Two capitalised words are a street and no unit.
_AMOUNT = re.compile(rf"[~≈<>≤≥约約]? ?[-+−]?({_CURRENCY})? ?[-+−]?\.?#(?! [A-Z][a-z]+ [A-Z])[^#]{{0,16}}")
_WITH_UNITS = re.compile(r"#[^#]{1,8}(#[^#]{0,8})+")
_SEVERAL = re.compile(r"\{#\}|([\w.]+ ?\(|[\[{]).*#.*#.*[\])}]|[\W_]*#([\W_xNSEW]*#)+[\W_NSEW]*", re.DOTALL)
# Telephone and account numbers, IP addresses, versions and UUIDs in braces.
_CODE = re.compile(
    r"(\+|0\d|\(\d{2,4}\))[\d ().-]{6,}|\d+([-.]\d+){2,}|\d{3,}-\d{4,}|\d{3,4}( \d{3,4})+ \d{4}|\{[\w-]{36}\}"
)
# Dutch postcodes, such as 1028 AB, unless the letters are a common unit.
_POSTCODE = re.compile(r"[1-9]\d{3} ?(?![KMGT]B|[KM][GLMW]|[CS][CFM]|[HP][PSZ]|FT|LB|OZ|KR)[A-Z]{2}")
# The form of a band, such as 18-25, $10k–$20k or 5 to 9 years.
_BAND = re.compile(r"[^#\w]?#[^#\s]{0,3} ?([-–—~]|to) ?[^#\w]?#[^#]{0,16}")
_TIME = re.compile(r"\d{1,3}(:[0-5]\d){1,2}(\.\d+)?")
# Dates that the reader knows only with a pattern, such as 5 марта 2024 or 2024年3月.
_DATE = re.compile(
    r"(\d{1,4}([-/.] ?)\d\d?\2\d{2,4}|\d\d?\.? \w{3,}\.?,? (19|20)\d\d|\d{4}[年년] ?\d\d?[月월].*)([ T,].*)?"
)
# For the cast that a refusal shows. -$5, ($5) and 5- are negative. The point of $.99 is decimal, and that of Rs.99 not.
_NEGATIVE = "^[^0-9]*[-−(]|[0-9]-$"
_MAGNITUDE = r"(?:\pL[.])?([0-9]*[.]?[0-9]+(e[-+][0-9]+)?)"


class Content(NamedTuple):
    """What most of a column's values are, judged by a sample that has no gaps."""

    kind: Kind = "words"
    values: Sequence[str] = ()  # those of that kind, the commonest first
    others: Sequence[str] = ()
    rows: int = 0  # in the sample
    are_codes: bool = False  # whether numbers are written as identifiers are

    def is_varied(self, fewest_rows: int = 4) -> bool:
        """Whether it is more than a few values that repeat."""
        distinct = len(self.values) + len(self.others)
        return distinct > MOST_CLASSES or (self.rows >= fewest_rows and distinct > 0.8 * self.rows)

    @property
    def may_be_identifier(self) -> bool:
        return self.kind == "words" or self.are_codes

    @property
    def may_be_category(self) -> bool:
        is_number = self.kind == "numbers" and not any(re.match("0[0-9]", value) for value in self.values)
        return self.kind == "words" or not (is_number or self.is_varied())

    @property
    def list_length(self) -> int | None:
        if self.kind != "lists":
            return None
        return next(filter(None, (len(re.findall(r"[^][,\s]+", value)) for value in self.values)), None)

    def refusal(self, role: str, name: str, otherwise: str) -> Error:
        """`role` is "column" or "label", and `otherwise` the way out if the text is meant as it is."""
        what = {"amounts": "numbers", "several numbers": "several numbers in a cell"}.get(self.kind, self.kind)
        others = self.others or [value for value in self.values if value.isascii() != self.values[0].isascii()]
        odd = f" (it also has {others[0]!r:.60})" if others else ""
        cause = f"The {role} {name!r} is text, but mostly {what}, such as {self.values[0]!r:.60}{odd}."
        return Error(f"{cause} {self._way_out(name)} {otherwise}")

    def _way_out(self, name: str) -> str:
        if self.kind == "dates":
            return (
                "For a text file or a sheet, give --date-format with dmy, mdy or a pattern such as %y.%m.%d (in SQL, "
                "reading := {'date_format': 'dmy'}). Otherwise cast it to DATE, or use strptime."
            )
        if self.kind == "times":
            cast = sql(t"epoch(try_cast({name:id} AS INTERVAL))")
            return f"Cast it to a number, as in {cast}, which gives seconds and takes 5:38 for hours and minutes."
        if self.kind in ("lists", "several numbers"):
            return "Give each number a column of its own, or write a feature as a list such as [1.5, 2]."
        units = {_form(value).partition("#")[2].strip(" .)") for value in self.values} - {""}
        mixed = f" Bring its units ({listed(sorted(units))}) to one first." if len(units) > 1 else ""
        return (
            f"If they are amounts, cast it to a number, as in {self._cast(name)}, or name its marks for a gap in "
            f"missing_values.{mixed}"
        )

    def _cast(self, name: str) -> str:
        plain = _plain_characters("".join(self.values))
        values = [re.sub(r"\s", " ", value).translate(str.maketrans(plain)) for value in self.values]
        numbers = [found[0] for value in values if (found := _NUMBER.search(value))]
        has_decimal_comma = any(MARKS.get(shape_of(number)) == "," for number in numbers)
        marks = {mark for number in numbers for mark in re.findall("[.,'’ ]", number)}
        column = t"{name:id}"
        if plain:
            column = t"translate({column}, {''.join(plain)}, {''.join(plain.values())})"
        text = column
        if thousands := "".join(sorted(marks - {"," if has_decimal_comma else "."})).replace(" ", r"\pZ"):
            text = t"regexp_replace({text}, {f'[{thousands}]'}, '', 'g')"
        if has_decimal_comma:
            text = t"replace({text}, ',', '.')"
        if any(_form(value).lstrip("-+") != "#" for value in self.values):
            text = t"if(regexp_matches({column}, {_NEGATIVE}), '-', '') || regexp_extract({text}, {_MAGNITUDE}, 1)"
        return sql(t"try_cast({text} AS DOUBLE)")


def _plain_characters(text: str) -> dict[str, str]:
    """The ASCII for the digits of each other script in the text, and for full-width signs. A cast reads no others."""
    zeros = {ord(digit) - int(digit) for digit in set(text) if digit.isdecimal() and not digit.isascii()}
    plain = {chr(zero + digit): str(digit) for zero in sorted(zeros) for digit in range(10)}
    if ord("０") in zeros:
        plain |= dict(zip("．，－＋（", ".,-+(", strict=True))
    return plain


def _is_band(text: str, form: str) -> bool:
    """Its ends ascend, unlike those of a score such as 3-1."""
    if not _BAND.fullmatch(form):
        return False
    low, high, *_ = (re.sub(r"[,'’ ]", "", number) for number in _NUMBER.findall(unicodedata.normalize("NFKC", text)))
    return low.count(".") > 1 or high.count(".") > 1 or float(low) < float(high)


def _form(text: str) -> str:
    """The text with # for each number. The 2 of m2 is part of its unit."""
    text = re.sub(r"(?<=m)[23]\b|#", "", unicodedata.normalize("NFKC", text))
    return _NUMBER.sub("#", text)


def _kind_of(text: str) -> tuple[Kind | None, str]:
    """One value's kind, or None for a gap. With its form, if only the other values can confirm that kind."""
    shape = shape_of(text)
    if shape in MISSING:
        return None, ""
    if shape == "list":
        return "lists", ""
    if not any(map(str.isdigit, text)):
        return "words", ""
    if looks_like_number(text):
        return "numbers", ""
    if shape in DATES | SHORT_DATES or _DATE.fullmatch(unicodedata.normalize("NFKC", text)):
        return "dates", ""
    form = _form(text)
    if _CODE.fullmatch(text) or _POSTCODE.fullmatch(text) or _is_band(text, form):
        return "words", ""
    if _TIME.fullmatch(text):
        return "times", ""
    if _AMOUNT.fullmatch(form):
        return "amounts", form.lstrip("-+−.").replace(" ", "")
    if _SEVERAL.fullmatch(form):
        return "several numbers", ""
    return ("several numbers", form) if _WITH_UNITS.fullmatch(form) else ("words", "")


def _are_codes(values: Collection[str], count: int) -> bool:
    """Digits with a leading zero or too many for an amount, or nearly consecutive integers."""
    if not all(re.fullmatch(r"\+?[0-9]+", value) for value in values):
        return False
    if any(len(value) > 15 or re.match(r"0[0-9]|\+[0-9]{8}", value) for value in values):
        return True
    return max(map(int, values)) - min(map(int, values)) < IDENTIFIER_SPREAD * count


def content_of(sample: Sequence[str], count: int, marks: Collection[str] = ()) -> Content:
    """From a sample of a column's `count` values. `marks` are those of a gap."""
    sizes = Counter(text for value in sample if (text := value.strip()) not in marks)
    found = {text: judged for text, _ in sizes.most_common() if (judged := _kind_of(text))[0]}
    forms = Counter[str]()
    for text, (_, form) in found.items():
        forms[form] += sizes[text] if form else 0
    share_forms = sum(size for _, size in forms.most_common(MOST_UNITS)) >= 0.9 * forms.total()
    by_kind: dict[Kind, list[str]] = defaultdict(list)
    for text, (kind, form) in found.items():
        by_kind[kind if kind and (share_forms or not form) else "words"].append(text)

    def rows(texts: Collection[str]) -> int:
        return sum(sizes[text] for text in texts)

    if 2 * rows(by_kind.pop("words", [])) >= rows(found):
        return Content()
    # Where bare numbers are no majority, they are among values such as '4G' and '3/4'.
    if 2 * rows(by_kind["numbers"]) <= rows(found):
        del by_kind["numbers"]
    if not by_kind:
        return Content()
    kind = max(by_kind, key=lambda kind: rows(by_kind[kind]))
    values = by_kind[kind]
    others = sorted(found.keys() - values)
    return Content(kind, values, others, rows(found), kind == "numbers" and _are_codes(found, count))
