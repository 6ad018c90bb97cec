"""Repeats a library's edit in the user's own text, so that the diff shows nothing else.

ruamel.yaml respaces a file, and `json` drops its comments. These are guesses, which the caller
checks by reading them back.
"""

import re
from collections.abc import Iterator
from itertools import islice, takewhile

# A quoted string, a word or a symbol, with the space before it.
_TOKEN = re.compile(r"""\s*(?:"(?:[^"\\\n]|\\.)*"|[\w./+-]+|\S)""")
# How many tokens before the change must match. Comments in between call for fewer.
_CONTEXT_LENGTHS = (12, 4, 2, 1)
_MOST_GUESSES = 10  # for each length
_MOST_TOKENS = 200
_SPACE = r"\s*"


def guesses(text: str, before: str, after: str) -> Iterator[str]:
    """Versions of `text` with the change from `before` to `after`, the likeliest first."""
    leading, removed, added = _change(before, after)
    if len(removed) > _MOST_TOKENS:
        return
    if not leading and not removed:
        yield text + ("\n" if text.strip() and not text.endswith("\n") else "") + after
    for length in _CONTEXT_LENGTHS:
        pattern = f"(?={_pattern(leading[-length:]).removeprefix(_SPACE)}({_pattern(removed)}))"
        for match in islice(re.finditer(pattern, text), _MOST_GUESSES):
            head, tail = text[: match.start(1)], text[match.end(1) :]
            yield from (head + new + tail for new in _spacings(added, match[1], tail, text))


def _change(before: str, after: str) -> tuple[list[str], list[str], str]:
    """The tokens before the change, those that it removes, and the text that it adds."""
    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    # Space counts only at the start of a line: ruamel.yaml keeps comments in their columns.
    left, right = ([t if "\n" in t else t.lstrip() for t in tokens] for tokens in (old, new))
    start = _shared(left, right)
    shared = _shared(left[start:][::-1], right[start:][::-1])
    return old[:start], old[start : len(old) - shared], "".join(new[start : len(new) - shared])


def _shared(one: list[str], other: list[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def _pattern(tokens: list[str]) -> str:
    """Matches these tokens, whatever the spacing and the quotes."""
    words = (token.strip() for token in tokens)
    return "".join(
        _SPACE + (f"""["']?{re.escape(w[1:-1])}["']?""" if w[:1] == '"' != w else re.escape(w))
        for w in words
    )


def _spacings(added: str, old: str, tail: str, text: str) -> Iterator[str]:
    """The ways to space new text, which takes the place of `old` and is followed by `tail`."""
    if old and "\n" not in old + added:
        yield old[: len(old) - len(old.lstrip())] + added.lstrip()
    if added.endswith(",") and re.match(r"""["'\w]""", tail):  # in an object on one line
        yield re.sub(r"\n\s*", " ", added).lstrip() + " "
    yield added
    if first := re.search(r"\n *(?=\S)", added):  # the file may be indented unevenly
        for indent in dict.fromkeys(re.findall(r"\n +(?=\S)", text)):
            yield added.replace(first[0], indent)
