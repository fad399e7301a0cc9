"""Splits a shell script into commands and words. Nothing is run, and only the script's own variables are known."""

import re
from collections.abc import Iterator, Mapping

from gpulse.diagnosis.launch import ASSIGNMENT, ENGINE_VARIABLE, LaunchError
from gpulse.diagnosis.launch_files.parsed_launch import UNRESOLVED

_MAX_EXPANDED_CHARACTERS = 20_000
_PROMPT = re.compile(
    r"(?m)^[ \t]*+(?:(?:\([\w.-]{1,40}\) )?(?:[\w.-]{1,40}@[^\s$#]{1,200}[$#]|\$|PS [^>\n]{0,200}>) |!(?=\w))"
)
_POWERSHELL_VARIABLE = re.compile(r"\$env:(\w++)( ?= ?)?")
_REFERENCE = r"\$(?:\{[^{}\n]{0,500}+\}|\([^()\n]{0,500}+\)|[A-Za-z_]\w*+|[0-9@*])"
_TOKEN = re.compile(
    rf"""
      (?P<blank> [ \t]++ | [\\`^][ \t]*+(?:\n(?:>[ ])?|\Z) | \\[ \t]++(?=[-\#\u2013\u2014]) | `\#[^`\n]*+` )
    | (?P<comment> (?<![^\s;])\#[^\n]*+ )
    | (?P<redirect> (?:(?<!\S)[0-9]|&)?>>?&?[ \t]*+[^\s;|&]*+ | <[ \t]++[^\s;|&]*+ )
    | (?P<array> (?<==)\( (?>(?:\s\#[^\n]*+|\$\([^()]*+\)|[^()])*) \)? )
    | (?P<end> [\n;&|()] )
    | '(?P<single> [^']*+ )'
    | "(?P<double> (?>(?:[^"\\]|\\.)*) )"
    | (?P<unclosed> ["'] )
    | (?P<reference> {_REFERENCE} | `[^`\n]*+` | <[\w -]{{1,60}}> )
    | \\(?P<escaped> [\W_] )
    | (?P<plain> [\w./:=,@+-]++ | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_IN_QUOTES = re.compile(rf'\\([\\"$`\n])|{_REFERENCE}')
_PARTS = re.compile(r"\$\{?(\w++)(?:(:?)[-=]([^}]*+)|:?\?[^}]*+)?\}?", re.DOTALL)
_NEXT_IS_FLAG = re.compile(r"(?>(?:[ \t]*+(?:#[^\n]*+)?\n){0,20})[ \t]*+[-\u2013\u2014]{1,2}[a-z]")
_DECLARATIONS = ("export", "set", "declare", "local", "readonly")


class ShellParser:
    """A parser that tracks a script's variables and arrays, and expands them as it splits commands."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self.environment = dict(environment or {})  # what a command started now would inherit
        self.variables = dict(self.environment)
        self.notes: list[str] = []
        self.arrays: dict[str, list[str]] = {}
        self._expanded_characters = 0

    def commands(self, script: str) -> Iterator[list[str]]:
        """Yield each command's words. Assignments are not yielded, but take effect as the iteration passes them."""
        script = _POWERSHELL_VARIABLE.sub(lambda found: f"export {found[1]}=" if found[2] else f"${found[1]}", script)
        for words in self._split(_PROMPT.sub("", script)):
            declared = words[1:] if words[0] in _DECLARATIONS else words
            assignments = [match for word in declared if (match := ASSIGNMENT.fullmatch(word))]
            if declared is words and len(assignments) < len(words):
                yield words
                continue
            self.variables |= {match[1]: match[2] for match in assignments}
            for name in (word.partition("=")[0] for word in declared):
                # An engine's variables count as exported, because people often leave `export` out of what they paste.
                if name in self.variables and (words[0] in ("export", "set") or ENGINE_VARIABLE.match(name)):
                    self.environment[name] = self.variables[name]

    def words(self, text: str) -> list[str]:
        return [word for command in self._split(text, takes_arrays=False) for word in command]

    def value(self, reference: str) -> str:
        """Expand `$NAME`, `${NAME}` or `${NAME:-default}`. An unknown variable gives `UNRESOLVED`."""
        parts = _PARTS.fullmatch(reference)
        if parts is None:
            return UNRESOLVED
        name, colon, default = parts.groups()
        value = self.variables.get(name)
        if default is not None and (value is None or (colon and not value)):
            value = UNRESOLVED if "$" in default else default.strip("\"'")
            if not self.notes:
                self.notes.append("Where a variable has a default, as in ${NAME:-default}, the default was taken.")
        return self.count_expansion(UNRESOLVED if value is None else value)

    def count_expansion(self, text: str) -> str:
        """Count expanded text against the size limit, and return it.

        The limit is needed because variables that refer to each other can double in size on every line.
        """
        self._expanded_characters += len(text) + 1
        if self._expanded_characters > _MAX_EXPANDED_CHARACTERS:
            raise LaunchError("the variables expand to far more than any launch needs")
        return text

    def _split(self, text: str, *, takes_arrays: bool = True) -> Iterator[list[str]]:
        words: list[list[str]] = []
        is_open = False  # whether the next piece joins the last word
        for token in _TOKEN.finditer(text):
            kind = token.lastgroup or ""
            if kind == "unclosed":
                line = text.count("\n", 0, token.start()) + 1
                raise LaunchError(f"the command cannot be split into words: no closing quotation on line {line}")
            # A line of flags belongs to the command above it, even where its backslash was lost.
            if kind == "end" and words and not (token[0] == "\n" and _NEXT_IS_FLAG.match(text, token.end())):
                yield ["".join(word) for word in words]
                words = []
            if kind == "array" and is_open and takes_arrays:
                self._assign_array("".join(words.pop()), self.words(token[0][1:].removesuffix(")")))
            if kind in ("blank", "comment", "redirect", "array", "end"):
                is_open = False
                continue
            for position, piece in enumerate(self._pieces(kind, token[kind], words[-1][0] if is_open else "")):
                if position or not is_open:
                    words.append([])
                words[-1].append(piece)
                is_open = True
        if words:
            yield ["".join(word) for word in words]

    def _pieces(self, kind: str, text: str, word_start: str) -> list[str]:
        if kind not in ("double", "reference"):
            return [text]
        array = "@" if text in ("$@", "${@}") else text[2:-4] if text.endswith("[@]}") else None
        if array in self.arrays:
            return [self.count_expansion(word) for word in self.arrays[array]]
        if kind == "double":
            return [_IN_QUOTES.sub(lambda found: found[1].strip("\n") if found[1] else self.value(found[0]), text)]
        return [self.value(text)] if ASSIGNMENT.match(word_start[:200]) else self.value(text).split()

    def _assign_array(self, target: str, words: list[str]) -> None:
        if target.endswith("+="):
            self.arrays.setdefault(target[:-2], []).extend(words)
        else:
            self.arrays[target[:-1]] = words
