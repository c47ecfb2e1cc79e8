"""Label Studio's full JSON export, in which a row has its text under `data` and its labels under `annotations`."""

import json
from pathlib import Path
from typing import Any

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import ColumnSpec, Record, listed, match, shown
from finetune_trainer.runtime.errors import InvalidInput

# The column that each kind of result fills, besides the one that is named after its control.
_COLUMNS = {"choices": "label", "taxonomy": "label", "rating": "score", "number": "score", "labels": "entities"}


def is_task(item: JsonObject) -> bool:
    return isinstance(item.get("data"), dict) and isinstance(item.get("annotations", item.get("completions")), list)


def record_of(task: JsonObject, wanted: ColumnSpec, path: Path, place: str, size: int) -> Record:
    if wanted.keeps_everything:
        rest = {key: value for key, value in task.items() if key != "data" and key not in task["data"]}
        return Record(place, {"id": task.get("id")} | task["data"] | rest, size)
    try:
        done = [one for one in task.get("annotations") or task.get("completions") or [] if not one.get("was_cancelled")]
        results = [
            _by_control(one["result"], f"{path}, {place}")
            for one in [one for one in done if one.get("ground_truth")] or done
        ]
        are_same = len({json.dumps(sorted(one.items()), sort_keys=True) for one in results}) == 1
    except (AttributeError, LookupError, TypeError):
        raise InvalidInput(f"{path}, {place}: the annotations are not as Label Studio exports them.") from None
    found = results[0] if are_same else {}
    by_control = {name: value for (name, _), value in found.items()}
    chosen = [choice for choice in wanted.chosen.values() if isinstance(choice, str)]
    labels: JsonObject = {}
    for column in dict.fromkeys(_COLUMNS.values()):
        names = [name for name, own in found if own == column]
        is_the_label = column == "score" and names and labels.get("label") == []
        if wanted.wants(column) or is_the_label:
            if names[1:] and not match(chosen, by_control):
                raise InvalidInput(
                    f"{path}, {place}: has answers to several controls, {listed(names)}. "
                    f"Name one in {wanted.column_setting.format('entities' if column == 'entities' else 'label')}."
                )
            labels[column] = by_control[names[0]] if names else [] if are_same else None
    # Label Studio leaves out a control in which nothing was chosen.
    labels |= {name: [] if are_same else None for name in chosen if not match([name], [*task["data"], *labels, "id"])}
    if not labels.get("label") and "score" in labels:
        labels["label"] = labels.pop("score")
    fields = (
        {"id": task.get("id")}
        | task["data"]
        | labels
        | {name: by_control[name] for name in chosen if name in by_control}
    )
    cause = "whose annotations disagree" if results else "with no annotation"
    return Record(place, fields, size, unlabelled=None if are_same else cause)


def _by_control(results: list[JsonObject], where: str) -> dict[tuple[str, str], list[Any]]:
    """By the control's name and its column. A choice that has offsets is about a span, and not about the text."""
    found: dict[tuple[str, str], list[Any]] = {}
    for result in results:
        value = result.get("value", {})
        kind = next((key for key in value if key in _COLUMNS or key.endswith("labels")), None)
        if kind and kind not in _COLUMNS:
            raise InvalidInput(
                f"{where}: has {shown(kind)}. Only spans in plain text, from the Labels tag, can be read."
            )
        if not kind or ("start" in value) != (kind == "labels"):
            continue
        if kind == "labels":
            items: Any = [{name: value.get(name) for name in ("start", "end", "text", "labels")}]
        else:
            items = ["/".join(path) for path in value[kind]] if kind == "taxonomy" else value[kind]
        found.setdefault((result["from_name"], _COLUMNS[kind]), []).extend(
            items if isinstance(items, list) else [items]
        )
    return {key: sorted(items, key=str) for key, items in found.items()}
