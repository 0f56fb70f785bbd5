"""Finds the pages of the docs, and splits their shell examples into single commands."""

import re
import shlex
from pathlib import Path

from support import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("CONTRIBUTING.md"), *sorted(ROOT.glob("docs/*.md"))]
SHELL_BLOCK = re.compile(r"^ *```(?:sh|bash|shell|console)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FOR_LOOP = re.compile(r"for (\w+) in ([^;\n]+); do (.+?); done")
SUBSTITUTION = re.compile(r"\$\(([^()]*)\)")
OPTIONAL_PART = re.compile(r"\[(-[^\]]*)\]")
SEPARATORS = {"|", "||", "&", "&&", ";"}
Words = tuple[str, ...]


def commands_on(page: Path) -> list[Words]:
    """Return every command in a page's shell blocks."""
    blocks = SHELL_BLOCK.findall(page.read_text("utf-8"))
    return [words for block in blocks for words in split_commands(block)]


def split_commands(block: str) -> list[Words]:
    """Split shell text into commands, with loops unrolled and `[--optional parts]` included."""
    block = FOR_LOOP.sub(_unroll, block.replace("\\\n", " "))
    block = OPTIONAL_PART.sub(r"\1", block)
    lines = [*SUBSTITUTION.findall(block), *SUBSTITUTION.sub("VALUE", block).splitlines()]
    commands: list[list[str]] = []
    for line in lines:
        lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;")
        lexer.whitespace_split = True
        commands.append([])
        for word in lexer:
            if word in SEPARATORS:
                commands.append([])
            elif commands[-1] or not re.match(r"\w+=", word):  # NAME=value is not the program
                commands[-1].append(word)
    return [tuple(words) for words in commands if words]


def _unroll(loop: re.Match[str]) -> str:
    name, values, body = loop.groups()
    return "\n".join(body.replace(f"${name}", value) for value in values.split())


def our_arguments(words: Words) -> Words | None:
    """Return the arguments that a command gives to `streamtse`, or None for another program."""
    program = Path(words[0]).name
    if program == "streamtse":
        return words[1:]
    if program in ("export-engines", "bench-rtf"):
        return (program, *words[1:])
    for index in range(len(words) - 1):
        if words[index : index + 2] == ("-m", "streamtse"):  # under python or torchrun
            return words[index + 2 :]
    return None
