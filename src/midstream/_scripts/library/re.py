"""`re` as Python has it, over Monty's.

Monty's takes no function for `sub`, reads its templates in another way, skips an empty match that follows
another match, has no `$` before a last newline, and has other characters in `\\w`.
"""

import re
import unicodedata
from typing import Any

error = PatternError = re.error
escape, Match = re.escape, re.Match
NOFLAG = 0
I = IGNORECASE = 2  # noqa: E741
M = MULTILINE = 8
S = DOTALL = 16
U = UNICODE = 32
X = VERBOSE = 64
A = ASCII = 256

_FLAGS = {"i": I, "m": M, "s": S, "u": U, "x": X, "a": A}
_TOKEN = r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\$"
_ASSERTION_OR_ESCAPE = r"(\\.|\(\?<?[=!](?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\[\\])*\))"
_TEMPLATE_ESCAPE = r"(?s)\\(g<\w+>|0[0-7]{0,2}|[0-7]{3}|[0-9]{1,2}|.?)"
_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}
_patterns: dict[tuple[str, int], Any] = {}


class Pattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern = self._body = pattern
        if inline := re.match(r"\(\?([aimsux]+)\)", pattern):
            self._body = pattern[inline.end() :]
            for letter in inline[1]:
                flags |= _FLAGS[letter]
        self.flags = flags if flags & A else flags | U
        re.compile(self._body, self.flags)  # so that a mistake is reported in the pattern as it was written
        pieces = re.split(_ASSERTION_OR_ESCAPE, self._body)
        pieces[1::2] = ["(?:)" if p[0] == "(" or p in (r"\b", r"\B") else p for p in pieces[1::2]]
        self._may_be_empty = bool(re.match("".join(pieces), "", self.flags))
        self._variants: dict[tuple[bool, str], Any] = {}

    def search(self, string: str) -> Any:
        return self._for(string).search(string)

    def match(self, string: str) -> Any:
        return self._for(string).match(string)

    def fullmatch(self, string: str) -> Any:
        return self._for(string).fullmatch(string)

    def finditer(self, string: str) -> Any:
        pattern = self._for(string)
        matches = list(pattern.finditer(string))
        if self._may_be_empty:
            is_lazy = re.search(r"(?<!\\)[*?}]\?", self._body)
            if is_lazy and "" in [match[0] for match in matches if match.end() < len(string)]:
                raise NotImplementedError("A lazy match of nothing is not yet supported. Write +? for *?")
            ends = {match.end() for match in matches} - {match.start() for match in matches}
            ahead = "(?=" + pattern.pattern + ("\n)" if self.flags & X else ")")
            matches += [match for match in re.finditer(ahead, string, self.flags) if match.start() in ends]
            matches.sort(key=lambda match: match.span())
        return iter(matches)

    def findall(self, string: str) -> Any:
        if not self._may_be_empty:
            return self._for(string).findall(string)
        rows = [[group or "" for group in match.groups() or [match[0]]] for match in self.finditer(string)]
        return [tuple(row) if len(row) > 1 else row[0] for row in rows]

    def split(self, string: str, maxsplit: int = 0) -> Any:
        if not self._may_be_empty:
            return self._for(string).split(string, maxsplit)
        return self._cut(string, maxsplit, lambda match: match.groups())[0]

    def sub(self, repl: Any, string: str, count: int = 0) -> Any:
        if isinstance(repl, str) and "\\" not in repl and not self._may_be_empty:
            return self._for(string).sub(repl, string, count)
        return self.subn(repl, string, count)[0]

    def subn(self, repl: Any, string: str, count: int = 0) -> tuple[str, int]:
        replace = _expander(repl) if isinstance(repl, str) else repl
        pieces, made = self._cut(string, count, lambda match: [replace(match)])
        return "".join([piece for piece in pieces if piece is not None]), made

    def _cut(self, string: str, most: int, between: Any) -> tuple[list[Any], int]:
        matches = list(self.finditer(string))[: max(most, 0) if most else None]
        pieces, position = [], 0
        for match in matches:
            pieces += [string[position : match.start()], *between(match)]
            position = match.end()
        return [*pieces, string[position:]], len(matches)

    def _for(self, string: str) -> Any:
        """Monty's pattern that means in this string what Python's does. Most strings need no change."""
        if not isinstance(string, str):
            raise TypeError(f"expected string or bytes-like object, got {type(string).__name__!r}")
        odd = ""
        if not string.isascii():
            if self.flags & A:
                raise NotImplementedError("re.ASCII is not yet supported. Write [0-9] or [A-Za-z0-9_]")
            odd = "".join(sorted([c for c in set(string) if _is_word(c) != bool(re.match(r"\w", c))]))
        key = string.endswith("\n") and "$" in self._body and not self.flags & M, odd
        if key not in self._variants:
            comment = r"|#[^\n]*" if self.flags & X else ""
            tokens = re.split(f"(?s)({_TOKEN}{comment})", self._body)
            tokens[1::2] = [_translated(token, *key) for token in tokens[1::2]]
            self._variants[key] = re.compile("".join(tokens), self.flags)
        return self._variants[key]


def _is_word(character: str) -> bool:
    return character == "_" or unicodedata.category(character)[0] in "LN"


def _translated(token: str, ends_in_newline: bool, odd: str) -> str:
    """`odd` has the characters that only one of Python and Monty has in `\\w`, such as accents."""
    if token == "$":
        return r"(?:$|(?=\n\Z))" if ends_in_newline else token
    if odd and token in (r"\b", r"\B"):
        word = _translated(r"\w", False, odd)
        after, other = ("!", "=") if token == r"\b" else ("=", "!")
        return f"(?:(?<={word})(?{after}{word})|(?<!{word})(?{other}{word}))"
    if odd and token[0] != "#" and r"\w" in token.lower():
        swapped = "".join([p.swapcase() if p.lower() == r"\w" else p for p in re.split(r"(\\.)", token)])
        wanted = "".join([character for character in odd if re.match(swapped, character)])
        return f"(?:(?![{odd}]){token}" + (f"|[{wanted}])" if wanted else ")")
    return token


def _expander(template: str) -> Any:
    """A function from a match to the template's text for it."""
    pieces: list[Any] = re.split(_TEMPLATE_ESCAPE, template)
    for place in range(1, len(pieces), 2):
        code = pieces[place]
        if code.isdigit() and (code[0] == "0" or len(code) == 3):
            pieces[place] = chr(int(code, 8))
        elif code.isdigit() or code.startswith("g<"):
            group = code.removeprefix("g<").removesuffix(">")
            pieces[place] = [int(group) if group.isdigit() else group]
        elif code in _ESCAPES or not re.fullmatch("[A-Za-z]?", code):
            pieces[place] = _ESCAPES.get(code, "\\" + code)
        else:
            raise error(f"bad escape \\{code}")
    return lambda match: "".join([p if isinstance(p, str) else match[p[0]] or "" for p in pieces])


def compile(pattern: Any, flags: int = 0) -> Any:
    if isinstance(pattern, Pattern):
        return pattern
    if (pattern, flags) not in _patterns:
        _patterns[pattern, flags] = Pattern(pattern, flags)
    return _patterns[pattern, flags]


def search(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).search(string)


def match(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).match(string)


def fullmatch(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).fullmatch(string)


def finditer(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).finditer(string)


def findall(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).findall(string)


def split(pattern: Any, string: str, maxsplit: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).split(string, maxsplit)


def sub(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).sub(repl, string, count)


def subn(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).subn(repl, string, count)
