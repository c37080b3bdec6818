"""Which columns are coordinates, as far as their names tell."""

import re
from collections.abc import Collection, Sequence

from knnsql.names import folded, words

type Pair = tuple[str, str]  # the northward coordinate, and then the eastward

# The words for latitude and longitude, in lower case. Those that are also width and length need their adjective.
_DEGREES: tuple[Pair, ...] = (
    *(("lat", "lon"), ("lat", "lng"), ("lat", "long"), ("latitude", "longitude")),
    *(("latitud", "longitud"), ("latitudine", "longitudine"), ("lintang", "bujur"), ("enlem", "boylam")),
    *(("breitengrad", "längengrad"), ("breitengrad", "laengengrad"), ("breedtegraad", "lengtegraad")),
    *(("geogr breite", "geogr. länge"), ("geografische breite", "geografische länge")),
    *(("breddegrad", "lengdegrad"), ("breddegrad", "længdegrad"), ("leveysaste", "pituusaste")),
    *(("szerokość geograficzna", "długość geograficzna"), ("zeměpisná šířka", "zeměpisná délka")),
    *(("földrajzi szélesség", "földrajzi hosszúság"), ("קו רוחב", "קו אורך"), ("عرض جغرافیایی", "طول جغرافیایی")),
    *(("γεωγραφικό πλάτος", "γεωγραφικό μήκος"), ("γεωγραφικο πλατος", "γεωγραφικο μηκος")),
    *(("широта", "долгота"), ("широта", "довгота"), ("vĩ độ", "kinh độ")),
    *(("纬度", "经度"), ("緯度", "經度"), ("緯度", "経度"), ("위도", "경도")),
    *(("خط العرض", "خط الطول"), ("अक्षांश", "देशांतर"), ("ละติจูด", "ลองจิจูด")),
)
_GRID: tuple[Pair, ...] = (("northing", "easting"), ("northings", "eastings"), ("hochwert", "rechtswert"))
# These have everyday meanings too, so they are coordinates only beside a latitude: its twin, or as a name's last word.
_AMBIGUOUS = ("long", "longitud")


def _spaced(name: str) -> str:
    """A name's words with a space on either side of each. A digit ends a word, as in lat1."""
    return f" {re.sub(r'(\d+)', r' \1 ', ' '.join(words(folded(name) if name.islower() else name)))} "


def _says(name: str, word: str) -> bool:
    """Outside ASCII a word may be written without spaces around it, as in GPS纬度."""
    return f" {word} " in _spaced(name) if word.isascii() else word in folded(name).replace("_", " ")


def _naming(names: Collection[str], table: Sequence[Pair], axis: int) -> list[str]:
    def names_axis(name: str, word: str) -> bool:
        return _spaced(name).rstrip("0123456789 ").endswith(f" {word}") if word in _AMBIGUOUS else _says(name, word)

    return [name for name in names if any(names_axis(name, pair[axis]) for pair in table)]


def _pairs(names: Collection[str], table: Sequence[Pair]) -> list[Pair]:
    north, east = (_naming(names, table, axis) for axis in (0, 1))
    if len(north) == len(east) == 1 and north != east:
        return [(north[0], east[0])]
    # Otherwise two names must differ in just those words: gpslat and gpslon are a pair, but flat and salon are not.
    by_folded = {folded(name): name for name in names}
    twins = (
        (name, by_folded.get(east_word.join(key.rsplit(north_word, 1))))
        for key, name in by_folded.items()
        for north_word, east_word in table
        if north_word in key
    )
    return list(dict.fromkeys((name, twin) for name, twin in twins if twin))


def degree_pairs(names: Collection[str]) -> list[Pair]:
    """Each latitude with its longitude."""
    return _pairs(names, _DEGREES)


def grid_pairs(names: Collection[str]) -> list[Pair]:
    """Each northing with its easting."""
    return _pairs(names, _GRID)


def xy_pairs(names: Collection[str]) -> list[Pair]:
    """Each y with the x whose name is otherwise the same, as with POINT_Y and POINT_X."""
    by_words = {_spaced(name): name for name in names}
    twins = ((name, by_words.get(key.replace(" y ", " x "))) for key, name in by_words.items() if " y " in key)
    return [(name, twin) for name, twin in twins if twin]


def is_coordinate(name: str) -> bool:
    """Whether a name says so even without the other half of its pair."""
    return any(_says(name, word) for pair in (*_DEGREES, *_GRID) for word in pair if word not in _AMBIGUOUS)


def find_axes(names: Collection[str]) -> Pair | None:
    """The latitude and the longitude, if the names have exactly one such pair."""
    return pairs[0] if len(pairs := degree_pairs(names)) == 1 else None


def latitude_among(first: str, second: str) -> str | None:
    """Of two columns that are known to be degrees, the one that their names make the latitude."""
    if axes := find_axes([first, second]):
        return axes[0]
    for table in (_DEGREES, [("y", "x")]):
        north, east = (_naming([first, second], table, axis) for axis in (0, 1))
        if len(north) == 1 and north != east:
            return north[0]
        if len(east) == 1 and north != east:
            return second if east == [first] else first
    return None
