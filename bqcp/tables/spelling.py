"""Matching names and labels that are spelt a little differently, and quoting them in messages."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from difflib import get_close_matches

_WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,]0)?")
_LONGEST_QUOTE = 60  # characters of a user's text that a message repeats


def fold(text: str) -> str:
    """What is left of a text when letter case, spacing and the coding of accents are set aside."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def loose_key(text: str) -> str:
    """As `fold`, and also without a final full stop, or a whole number's leading zeros and ".0"."""
    folded = fold(text)
    if number := _WHOLE_NUMBER.fullmatch(folded):
        return number[1] + number[2]
    return folded.removesuffix(".") or folded


def match_labels(values: Iterable[Hashable], known: Iterable[Hashable]) -> list[Hashable]:
    """Each value as the known label that it spells, or unchanged if it spells none or several.

    The strictest match wins: an equal label, then the same text, the same `fold`, and the same `loose_key`.
    So "7" stays "7" where "007" is known too. What a value matches does not depend on the other values.
    """
    exact = {label: label for label in known}
    values = list(values)
    matched = {value: exact[value] for value in values if value in exact}
    keys: tuple[Callable[[str], str], ...] = (str, fold, loose_key)
    for key in keys:
        unmatched = {value for value in values if value not in matched and value is not None}
        if not unmatched:
            break
        candidates: dict[str, list[Hashable]] = {}
        for label in exact.keys() - {None}:
            candidates.setdefault(key(str(label)), []).append(label)
        for value in unmatched:
            if len(found := candidates.get(key(str(value)), [])) == 1:
                matched[value] = found[0]
    return [matched.get(value, value) for value in values]


def closest_label(value: Hashable, known: Iterable[Hashable]) -> Hashable | None:
    """The known label that a value may be a misspelling of, to suggest in a message; or None."""
    by_key = {loose_key(str(label)): label for label in known}
    close = get_close_matches(loose_key(str(value)), by_key, n=1, cutoff=0.75)
    return by_key[close[0]] if close else None


def spelling_hint(value: Hashable, known: Iterable[Hashable]) -> str:
    """The end of a message about an unknown label, which suggests a known one if any is close."""
    close = closest_label(value, known)
    return "" if close is None else f"; is {value!r} a misspelling of {close!r}?"


def quote(text: str) -> str:
    """A user's text for a message: short, and with control characters escaped."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "...")


def quote_all(texts: Sequence[str], most: int = 12) -> str:
    """The first few of a user's texts, quoted for a message."""
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quote, texts[:most])) + more
