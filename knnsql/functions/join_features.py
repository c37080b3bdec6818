"""What a join compares when no features are named. It chooses only where there is one reading."""

from collections.abc import Collection, Mapping

from knnsql.errors import Error, listed
from knnsql.fitting.features import Columns, is_named_as_identifier
from knnsql.functions.binding import Kinds
from knnsql.names import find, resolve
from knnsql.neighbors.coordinates import degree_pairs, grid_pairs, is_coordinate, xy_pairs
from knnsql.options import Options
from knnsql.store.quoting import literal
from knnsql.store.sources import NUMBERS, TEXTS, element_of

# Text that hardly repeats counts as names from this many rows. That is sooner than at fit, as no column is left out.
NAME_ROWS = 5


def _places(kinds: Kinds, unused: Collection[str | None]) -> list[tuple[str, ...]]:
    """Each pair of coordinates, and each column of geometries."""
    names = [name for name in kinds if name not in unused]
    pairs = [*degree_pairs(names), *grid_pairs(names), *xy_pairs([n for n in names if kinds[n].id in NUMBERS])]
    return [*dict.fromkeys(pairs), *((name,) for name in names if kinds[name].id == "geometry")]


def _ask(shared: Collection[str], doubt: str, *choices: Collection[str]) -> Error:
    written = " or ".join(f"features := {literal(list(choice))}" for choice in choices if choice)
    return Error(f"The choice is among {listed(shared)}, {doubt}. Say which columns to compare, as in {written}.")


def _asked_for(options: Options, names: Collection[str]) -> set[str | None]:
    weighted = options.significance if isinstance(options.significance, dict) else ()
    return {find(name, names) for name in (*options.categorical, *options.text, *options.sets, *weighted)}


def shared_columns(source: Kinds, examples: Kinds, options: Options, conditions: Mapping[str, str]) -> dict[str, str]:
    """For each column of the examples that may be compared, the source's. `conditions` pairs columns in that way."""
    unused = {*conditions, *(find(name, examples) for name in options.exclude)}
    ids = {*filter(is_named_as_identifier, examples), find(options.id or "id", examples)}
    unused |= ids - _asked_for(options, examples)
    shared = {name: own for name in examples if name not in unused and (own := find(name, source))}

    theirs = _places(examples, unused)
    ours = _places(source, {*conditions.values(), *(find(name, source) for name in options.exclude)})
    common = [place for place in theirs if shared.keys() >= set(place)]
    if ours and theirs and not common:
        alike = (dict(zip(a, b, strict=True)) for a in ours for b in theirs if len(a) == len(b))
        if pairs := next(alike, None):
            raise Error(
                "Both sides have coordinates, but under different names. Say which columns to compare: for the "
                f"nearest place, features := {literal(pairs)}."
            )
        raise Error(
            f"The source has its places in {listed(ours[0])}, and the examples in {listed(theirs[0])}. Give both sides "
            "two columns, with vertex_extract(point, 'y') and vertex_extract(point, 'x'), and name them in features."
        )
    if not shared:
        raise Error(
            f"The source has the columns {listed(source)}, and the examples {listed(examples)}, so there is none to "
            "compare. Pair them, as in features := {'lat': 'latitude', 'lon': 'longitude'}."
        )
    if common and len(shared) > len(common[0]):
        # The pair alone would be poor advice for x, y and z.
        are_numbers = all(examples[name].id in NUMBERS for name in shared)
        raise _ask(shared, "of which only some are coordinates", *common, shared if are_numbers else ())
    paired = {*place for place in (*degree_pairs(source), *degree_pairs(examples))}
    halves = [name for name, own in shared.items() if is_coordinate(name) or {name, own} & paired]
    if halves and not common:
        others = [name for name in shared if name not in halves]
        raise _ask(shared, f"and {halves[0]!r} is half of a pair of coordinates", others, shared)
    return shared


def check_has_no_outcome(shared: Collection[str], kinds: Kinds, options: Options) -> None:
    """Nothing tells a study's outcome from its covariates, and matching on it would hide the effect."""
    if any(kinds[name].id in NUMBERS and not find(name, options.categorical) for name in shared):
        raise Error(
            f"Both sides have {listed(shared)}, and one_to_one would match on a study's outcome if that is among them. "
            f"Name it in exclude, or keep only the columns to compare in features := {literal(list(shared))}."
        )


def chosen(columns: Columns, shared: Collection[str], options: Options) -> list[str]:
    """Those of the shared columns to compare, now that the examples' values are known."""
    asked_for = _asked_for(options, shared)
    empty = columns.empty([name for name in shared if name not in asked_for])
    if not (names := [name for name in shared if name not in empty]):
        raise Error(
            f"The choice is among {listed(shared)}, but the examples have no values there. Name other features."
        )
    marked = columns.are_marked_numbers(names, options.missing_values)
    lists = [name for name, content in columns.contents(names).items() if content.list_length]
    typed = [name for name in names if element_of(columns.kinds[name]).id not in TEXTS | {"enum", "boolean"}]
    not_numbers = (*options.categorical, *options.text, *options.sets)
    if len(names) == 1 or all(find(name, not_numbers) for name in marked + lists + typed):
        return names
    unasked = [name for name in names if name not in asked_for]
    if identifiers := columns.identifiers(unasked, options.missing_values, NAME_ROWS):
        others = [name for name in names if name not in identifiers]
        raise _ask(names, f"and the values of {listed(identifiers)} hardly repeat, like names", others, identifiers)
    return names


def texts(columns: Columns, compared: Collection[str], options: Options) -> list[str]:
    """The columns to compare by their spelling: those named as text, and all where nothing but text is compared."""
    names = [resolve("column", name, columns.kinds) for name in compared if not find(name, options.exclude)]
    names = [name for name in names if not find(name, (*options.categorical, *options.text))]
    if options.metric == "hamming" or any(columns.kinds[name].id != "varchar" for name in names):
        return list(options.text)
    # Text that is numbers but for its marks is compared as numbers, unless they are codes, such as telephone numbers.
    marked = columns.are_marked_numbers(names, options.missing_values)
    if marked and set(marked) - columns.identifiers(marked, options.missing_values, NAME_ROWS).keys():
        return list(options.text)
    contents = columns.contents(names, options.missing_values).values()
    are_words = all(content.may_be_identifier or content.may_be_category for content in contents)
    return [*options.text, *names] if are_words and not any(one.list_length for one in contents) else list(options.text)
