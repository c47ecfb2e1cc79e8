"""Reads YAML as kubectl does, within limits, and writes YAML that kubectl reads back unchanged."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_DOCUMENTS = 1000
# Of all values together, with each alias counted as what it stands for.
MAX_CHARACTERS = 4 * MAX_BYTES


class InvalidYaml(ValueError):
    pass


_TAG = "tag:yaml.org,2002:"
# PyYAML alone takes 2e-5 for a string, 12:30 for a number and 2026-01-01 for a date.
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"[yYnN]|yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0[0-7_]*|[1-9][0-9_]*|0x[0-9a-fA-F_]+|0b[01_]+)",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + tag, re.compile(rf"(?:{pattern})\Z")) for tag, pattern in _PLAIN_SCALARS.items()]
    }
    bool_values = yaml.SafeLoader.bool_values | {"y": True, "n": False}
    _depth = _documents = _values = _characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth >= MAX_DEPTH:
            raise InvalidYaml(f"line {self.line + 1}: nested more than {MAX_DEPTH} levels deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        self._documents += 1
        if self._documents > MAX_DOCUMENTS:
            raise InvalidYaml(f"holds more than {MAX_DOCUMENTS:,} documents")
        self._check_expansion(node)
        return super().construct_document(node)

    def _check_expansion(self, root: yaml.Node) -> None:
        """Follows aliases, with which a small file can stand for a huge or endless one. The limits are per file."""
        pending = [(root, 1)]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_DEPTH:
                raise InvalidYaml(f"line {node.start_mark.line + 1}: nested more than {MAX_DEPTH} levels deep")
            if isinstance(node, yaml.MappingNode):
                _check_keys_differ(node)
                pending += [(child, depth + 1) for pair in node.value for child in pair]
            elif isinstance(node, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in node.value]
            else:
                self._characters += len(node.value)
            self._values += 1
            if self._values + len(pending) > MAX_VALUES:
                raise InvalidYaml(f"holds more than {MAX_VALUES:,} values")
            if self._characters > MAX_CHARACTERS:
                raise InvalidYaml(f"holds more than {MAX_CHARACTERS:,} characters, with its aliases written out")


def _check_keys_differ(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise InvalidYaml(f"line {key.start_mark.line + 1}: a key must be plain text")
        if key.value in seen:
            raise InvalidYaml(f"line {key.start_mark.line + 1}: {key.value} is set twice")
        seen.add(key.value)


def _as_sent(value: Any) -> Any:
    """kubectl sends 2.0 as 2, and a field that is null counts as unset."""
    if isinstance(value, dict):
        return {str(key): _as_sent(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_sent(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def parse_documents(content: bytes) -> list[Any]:
    if len(content) > MAX_BYTES:
        raise InvalidYaml(f"is larger than {MAX_BYTES // 2**20} MiB")
    try:
        return [_as_sent(document) for document in yaml.load_all(content, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in (error.problem or "") else ""
        raise InvalidYaml(f"{where}{error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":  # it decodes, but has a control character
            raise InvalidYaml(f"is not YAML: {error.reason}, such as #x{error.character:02x}") from None
        line = content.count(b"\n", 0, error.position) + 1
        raise InvalidYaml(f"line {line}: the text is not UTF-8; save the file as UTF-8") from None
    except InvalidYaml:
        raise
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise InvalidYaml(f"is not YAML: {' '.join(str(error).split())}") from None


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if _is_safe_bare(text) else '"')


def _is_safe_bare(text: str) -> bool:
    """PyYAML would leave `2e-5` and `y` bare, which kubectl reads as a number and a boolean."""
    return text.isprintable() and (text[:1].isalpha() or text.startswith("/")) and text.lower() not in ("y", "n")


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_documents(documents: Iterable[object]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def dump_line(value: object) -> str:
    """A mapping of one field on one line, as it can be pasted into a job file."""
    text = yaml.dump(value, Dumper=_Dumper, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]
