"""Phrases that many messages share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def hint(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    folded = {each: each.casefold() for each in known}
    close = get_close_matches(str(name).casefold(), folded.values(), n=1)
    meant = [each for each in folded if folded[each] in close]
    return f"did you mean {meant[0]!r}?" if meant else f"known: {', '.join(folded) or 'none'}"


def counted(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'s' if noun and number != 1 else ''}".strip()


def first_few(ids: Sequence[int], *, total: int | None = None) -> str:
    """`total` is how many there are, if `ids` has only some."""
    shown = ids[:10]
    return ", ".join(map(str, shown)) + (", ..." if (total or len(ids)) > len(shown) else "")
