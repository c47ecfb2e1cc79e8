"""The data formats. A new one is a file here and a line in `_READERS`."""

from collections.abc import Callable
from pathlib import Path

from finetune_trainer.data.columns import ColumnSpec, Table
from finetune_trainer.data.files import COMPRESSED_SUFFIXES, inner_name
from finetune_trainer.data.formats.arrow_files import read_arrow, read_parquet
from finetune_trainer.data.formats.conll import read_conll
from finetune_trainer.data.formats.delimited import read_delimited
from finetune_trainer.data.formats.json_files import read_json
from finetune_trainer.data.formats.workbook import read_workbook
from finetune_trainer.runtime.errors import InvalidInput

_READERS: dict[str, Callable[[Path, ColumnSpec], Table]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), read_conll),
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
}


def format_of(path: Path) -> str | None:
    suffix = Path(inner_name(path)).suffix.lower()
    return suffix if suffix in _READERS else None


def is_text(path: Path) -> bool:
    return _READERS.get(format_of(path) or "") in (read_json, read_delimited, read_conll)


def read_table(path: Path, wanted: ColumnSpec) -> Table:
    suffix = format_of(path)
    if suffix is None:
        raise InvalidInput(
            f"{path} is not in a format that can be read. The name must end in {', '.join(_READERS)}, "
            f"which {', '.join(COMPRESSED_SUFFIXES)} may follow."
        )
    return _READERS[suffix](path, wanted)
