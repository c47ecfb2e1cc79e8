"""Recognises credentials, and hides them in any text that leaves a job: its log, its status, a tracker or a model card.

In a pod, every value that comes from a Secret counts. Anywhere, so do a value whose name says that it is a credential,
and the well-known shapes of tokens.
"""

import ast
import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from finetune_api.names import MOUNTED_SECRETS_VARIABLE, SECRET_VARIABLE_PREFIX

HIDDEN = "****"
# A shorter value, such as 1 or yes, is all over any log.
_SHORTEST, _SHORTEST_WITHIN_A_WORD = 4, 8
_LONGEST_PARSED, _LONGEST_NAMED = 2**14, 2**9
# A variable, a call, a sentence, a number, or a keyword of YAML or JSON.
_NO_LITERAL = re.compile(r"[$({\[ ]|^(\d+|null|none|true|false)$", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")
_PASSWORD = re.compile(r"PASS(WORD|WD|PHRASE)S?$")
_KEY = re.compile(r"(API|ACCESS|ACCOUNT|STORAGE|PRIVATE|SECRET)_?KEYS?(_|$)")
_CREDENTIAL = re.compile(r"(SECRET|CREDENTIAL|CONNECTION_STRING|AUTHORIZATION)S?(_|$)|TOKEN$")
# These also name columns and settings, so the value must look random too.
_MAYBE_CREDENTIAL = re.compile(r"(^|_)((KEY|PASS|PWD|PAT|AUTH)$|TOKENS?(_|$))")
_RANDOM = re.compile(r"(?=(.*[0-9]){2})(?![a-z0-9]+(_[a-z][a-z0-9]*)+$)(?!.*\.[a-z]\w{0,7}$)\S{12,}")
_ABOUT_A_CREDENTIAL = re.compile(
    r"_(FILE|PATH|DIR|NAME|COLUMN|TYPE|ENV|VAR|VARIABLE|PATTERN|PREFIX|UR[LI])$"
    r"|(^|_)(PAD|[BE]OS|UNK|CLS|SEP|MASK|SPECIAL|START|END|STOP)_TOKEN"
)
_PLACEHOLDER = re.compile(r"[<\[][^\n\"]*[>\]]")
_PATH_OR_VARIABLE = re.compile(r"(\.{0,2}|~)/[-\w./]*\.\w+|/[a-z]+/[-\w./]*|[A-Z]+(_[A-Z]+)+")
_FIELD = re.compile(r"""(?<![-\w.])([-\w.]+)["']?(?:\s*[=:]\s*|(?<=password) )("[^"]*"|'[^']*'|[^\s;]+)""")
# Each has one group: the part to hide. All begin with a literal, so that the search is fast.
_SHAPES = tuple(
    re.compile(shape)
    for shape in (
        r"(hf_(?<!\whf_)[A-Za-z0-9]{30,})",
        r"(sk-(?<![-\w]sk-)(?=[-\w]{0,200}[0-9])(?=[-\w]{0,200}[A-Za-z0-9]{16})[-\w]{20,})",
        r"(gh[opsur]_[A-Za-z0-9]{30,})",
        r"(github_pat_\w{30,})",
        r"(glpat-[-\w]{20,})",
        r"(xox[abprs]-[-\w]{20,})",
        r"(A[KS]IA[A-Z0-9]{16})\b",
        r"(AIza[-\w]{35})",
        r"(eyJ(?<![-\w]eyJ)[-\w]{8,}\.eyJ[-\w]{8,}\.[-\w]+)",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----((?:[\s\\]*[A-Za-z0-9+/=]{16,})+)",
        r"=(?i:(?<=\bsig=)|(?<=\bsignature=)|(?<=\bcredential=)|(?<=security-token=)|(?<=accountkey=))([^&;\s'\"]+)",
    )
)
# Over HTTP a token can stand in place of the user. In abfss://container@account it is no login at all.
_URL_LOGIN = re.compile(r"://((?:(?<=http://)|(?<=https://)|(?=[^/\s@]*:))[^/\s@]+)@")
_OPTION = re.compile(r"(?<![^\s\0])(--?[-\w.]+(?=[=\s\0])|[\w.]+(?==))([=\s\0])(?!-)([^\s\0]+)")
_URL_PASSWORD = re.compile(r"://[^/\s@:]*:([^/\s@{}$%<][^/\s@{}]*)@")


def is_credential(name: str, value: str) -> bool:
    """By its name, such as HF_TOKEN, dbPassword or --api-key."""
    words, value = "_".join(_WORD.findall(name)).upper(), value.strip()
    if _ABOUT_A_CREDENTIAL.search(words) or _PLACEHOLDER.fullmatch(value):
        return False
    if _PASSWORD.search(words):
        return len(value) >= _SHORTEST
    if len(value) < _SHORTEST_WITHIN_A_WORD or value.isdecimal():
        return False
    if _KEY.search(words):
        return not re.fullmatch(r"[A-Z]+(_[A-Z]+)+|[~./].*\.\w+", value)
    is_named = _CREDENTIAL.search(words) or (_MAYBE_CREDENTIAL.search(words) and _RANDOM.fullmatch(value[:200]))
    return bool(is_named) and not _PATH_OR_VARIABLE.fullmatch(value)


class Redactor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        values = [
            value
            for name, value in environment.items()
            if name.startswith(SECRET_VARIABLE_PREFIX)
            or (not name.startswith("FINETUNE_") and is_credential(name, value))
        ]
        values += _mounted(json.loads(environment.get(MOUNTED_SECRETS_VARIABLE, "[]")))
        forms = {form for value in values for part in _parts(value) for form in _spellings(part)}
        self._forms = sorted(forms, key=len, reverse=True)
        self.longest = len(self._forms[0]) if forms else 0

    def __call__(self, text: str) -> str:
        for form in self._forms:
            if len(form) >= _SHORTEST_WITHIN_A_WORD:
                text = text.replace(form, HIDDEN)
            elif form in text:
                text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", HIDDEN, text)
        for shape in (*_SHAPES, _URL_LOGIN):
            text = shape.sub(lambda found: found.string[found.start() : found.start(1)] + HIDDEN + _after(found), text)
        return text

    def finds(self, text: str) -> bool:
        """Stricter than hiding: a login with no password, as in git@host, is no credential."""
        known = (form for form in self._forms if len(form) >= _SHORTEST_WITHIN_A_WORD)
        return any(form in text for form in known) or any(shape.search(text) for shape in (*_SHAPES, _URL_PASSWORD))


def _after(found: re.Match[str]) -> str:
    return found.string[found.end(1) : found.end()]


def _mounted(places: Sequence[str]) -> Iterator[str]:
    """A Secret's volume is a folder of files, or with a subPath one file."""
    for place in map(Path, places):
        for path in (place, *place.glob("..data/**/*")):
            with contextlib.suppress(OSError):
                yield path.read_text(errors="surrogateescape")


def _parts(value: str) -> Iterator[str]:
    """The value, and what a program may print of it: a line, a field of JSON or of a file, a URL's password."""
    if len(value.strip()) >= _SHORTEST:
        yield value.strip()
    parts = [line.strip() for line in value.splitlines()]
    yield from (unquote(password) for password in _URL_PASSWORD.findall(value) if len(password) >= _SHORTEST)
    for name, field in ((name, field.strip("'\"")) for name, field in _FIELD.findall(value[:_LONGEST_PARSED])):
        if is_credential(name, field):
            yield field
        elif "\n" in value.strip():
            parts.append(field)
    with contextlib.suppress(ValueError, RecursionError):
        parts += [line.strip() for text in _texts(json.loads(value)) for line in text.splitlines()]
    yield from (part for part in parts if len(part) >= _SHORTEST_WITHIN_A_WORD)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _spellings(text: str) -> set[str]:
    raw = text.encode(errors="surrogateescape")
    escaped = json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1], repr(raw)[2:-1]
    return {text, *escaped, repr(f'"{text}')[2:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)}


@functools.lru_cache(maxsize=4)
def _redactor(variables: tuple[tuple[str, str], ...]) -> Redactor:
    return Redactor(dict(variables))


def redacted(text: str, environment: Mapping[str, str] = os.environ) -> str:
    return _redactor(tuple(environment.items()))(text)


def redacted_json(value: Any) -> Any:
    """Hides credentials in the keys and texts of a JSON value, and leaves its structure whole."""
    hide = _redactor(tuple(os.environ.items()))

    def within(item: Any) -> Any:
        if isinstance(item, dict):
            return {hide(key): within(inner) for key, inner in item.items()}
        return list(map(within, item)) if isinstance(item, list) else hide(item) if isinstance(item, str) else item

    return within(value)


def redacted_arguments(words: Sequence[str]) -> list[str]:
    """Also hides what follows an option such as --api-key, in one word or in a shell's command line."""

    def hide(found: re.Match[str]) -> str:
        return found[1] + found[2] + HIDDEN if is_credential(found[1], found[3].strip("'\"")) else found[0]

    return [redacted(word) for word in _OPTION.sub(hide, "\0".join(words)).split("\0")]


def redacted_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """To tell runs apart. Only a short value is shown, since a long one may be a credential of no known kind."""

    def shown(name: str, value: str) -> str:
        if is_credential(name, value) or redacted(value) != value:
            return HIDDEN
        return f"sha256:{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:8]}" if value[24:] else value

    return {name: shown(name, value) for name, value in variables.items()}


def redacted_script(script: Mapping[str, Any]) -> dict[str, Any]:
    """What tells one `spec.script` from another, with a digest in place of its code."""
    code = json.dumps([script.get(field) for field in ("source", "files", "project")], sort_keys=True)
    words = {field: redacted_arguments(script[field]) for field in ("command", "args", "packages") if field in script}
    return {"code": hashlib.sha256(code.encode()).hexdigest()[:8], **words}


def credentials_among(words: Sequence[str]) -> list[str]:
    """The values that `redacted_arguments` hides for their options' names."""
    options = ((name, value.strip("'\"")) for name, _, value in _OPTION.findall("\0".join(words)))
    return [value for name, value in options if is_credential(name, value)]


def credential_in(source: str) -> tuple[str, int] | None:
    """The name and the line of the first text in Python source that is a credential."""
    redactor = _redactor(tuple(os.environ.items()))

    def search(node: ast.AST, name: str, owner: str) -> Iterator[tuple[str, int]]:
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            text = node.value if isinstance(node.value, str) else node.value.decode(errors="replace")
            is_prose = " " in text.strip() and not text.startswith(("Bearer ", "Basic ", "{"))
            if redactor.finds(text) or (is_credential(name, text) and not (is_prose and "pass" not in name.lower())):
                yield name or owner or "A text", node.lineno
        named = _named_values(node, name)
        for child in ast.iter_child_nodes(node):
            yield from search(child, named.get(child, ""), name or getattr(node, "name", None) or owner)

    with contextlib.suppress(SyntaxError, ValueError):
        if found := next(search(ast.parse(source), "", ""), None):
            return found
    return ("A comment", line) if (line := line_with_credential(source)) else None


def line_with_credential(text: str, *, by_name: bool = False) -> int | None:
    """The first line with a token of a well-known shape, a URL's password, or a credential of this process.

    With `by_name`, also one such as `API_KEY=...` or `password: ...`, as in a shell or settings file.
    """
    redactor, lines = _redactor(tuple(os.environ.items())), text.split("\n")

    def names_one(line: str) -> bool:
        fields = ((name, value.strip("'\",)]}\\")) for name, value in _FIELD.findall(line[:_LONGEST_NAMED]))
        return any(is_credential(name, value) and not _NO_LITERAL.search(value) for name, value in fields)

    if redactor.finds(text):  # a private key spans lines
        found = (n for n, line in enumerate(lines, 1) if redactor.finds(line) or "PRIVATE KEY-----" in line)
        return next(found, 1)
    return next(
        (n for n, line in enumerate(lines, 1) if by_name and not line.lstrip().startswith("#") and names_one(line)),
        None,
    )


def _named_values(node: ast.AST, own_name: str) -> dict[ast.AST | None, str]:
    match node:
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return {value: ast.unparse(target)}
        case ast.List(items) | ast.Tuple(items):
            return dict.fromkeys(items, own_name)
        case ast.Call(args=[ast.Constant(str(name)), default]):  # such as os.getenv
            return {default: name}
        case ast.keyword(str(name), value):
            return {value: name}
        case ast.Dict(keys, values):
            return {v: str(k.value) for k, v in zip(keys, values, strict=True) if isinstance(k, ast.Constant)}
        case ast.arguments():
            positional = zip(reversed(node.defaults), reversed(node.posonlyargs + node.args), strict=False)
            return {v: k.arg for v, k in (*positional, *zip(node.kw_defaults, node.kwonlyargs, strict=True))}
    return {}
