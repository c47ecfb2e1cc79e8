"""The rules of `data.validation` for classification: which column is the label, and what its values mean."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from finetune_api.recipe import Data
from finetune_trainer.data.columns import listed, match, normalised, shown
from finetune_trainer.data.counts import RowCounts, rows
from finetune_trainer.data.validation import MAX_SKIPPED_SHARE, Facts, Finding, Fix, Problem, about_blank_labels
from finetune_trainer.tasks.label_rules import (
    about_coverage,
    about_head,
    about_lookalikes,
    about_too_many,
    about_weights,
    as_separate_classes,
    joined_labels,
    unfitting_names,
)
from finetune_trainer.tasks.labels import (
    Classes,
    are_integers,
    classes_of,
    in_order,
    key_of_name,
    label_key,
    positive_class,
)
from finetune_trainer.tasks.texts import about_pairs

_MARKER = re.compile(r"(?i)-1|-100|[-\u2013\u2014?._]+|[(<\[]?(na|n/a|n\.a\.|nan|null)[)>\]]?|#n/a|#[a-z/0]+[!?]|\\n")
_MARKERS_AMONG_NUMBERS = {"none", "nil", "unknown", "unlabeled", "unlabelled"}
_FRACTION = re.compile(r"[-+]?([0-9]*[.,][0-9]+|[0-9](\.[0-9]+)?[eE]-[0-9]+)")
_LABEL_WORDS = re.compile(r"label|class|categor|target|sentiment|intent|polarity|^y$")
_METADATA = re.compile(
    r"split|fold|set|subset|partition|lang(uage)?|locale|source|(.*(date|time|year|month|day|version|batch))"
    r"|(user|author|annotator|worker|rater)(name|id)?|created(at)?|updated(at)?|notes?|comments?"
)
_MAX_CANDIDATE_CLASSES = 200
_FEW_ROWS = 20


def unlabelled(data: Data, counts: Sequence[RowCounts], only_evaluates: bool) -> Collection[str]:
    """Until the user says what a label such as -1 means, its rows are set aside, and `rules` refuses the job."""
    if data.unlabelled is not None:
        return set(map(key_of_name, data.unlabelled))
    labels = {label for own in counts for label in own.labels}
    names = data.label_names or counts[0].class_names or []
    markers = _markers(labels) - set(map(key_of_name, names))
    # Three names for -1, 0 and 1 name all three. A file that is only evaluated may just lack a class.
    is_named = data.label_names and not only_evaluates and len(names) == len(labels) and are_integers(labels)
    return set() if is_named and markers == {"-1"} and "-1" in counts[0].labels else markers


def _markers(labels: Collection[str]) -> set[str]:
    found = {label for label in labels if _MARKER.fullmatch(label)}
    words = {label for label in labels if label.casefold() in _MARKERS_AMONG_NUMBERS}
    others = set(labels) - found - words
    return found | words if others and are_integers(others - {"true", "false"}) else found


def looks_like_score(key: str) -> bool:
    return bool(_FRACTION.fullmatch(key))


def rules(facts: Facts) -> Iterator[Finding]:
    yield from _about_columns(facts)
    yield from _about_missing_labels(facts)
    if not (labels := facts.labels_in(facts.first)):
        return
    if problems := list(_about_values(labels, facts)):
        yield from problems
    elif classes := classes_of(facts):
        yield from _about_classes(classes, facts)
        yield from about_head(classes, facts)
    else:
        yield unfitting_names(facts)


def _about_columns(facts: Facts) -> Iterator[Problem]:
    counts, chosen = facts.first, facts.recipe.data.columns.as_written()
    text, label = counts.columns["text"], counts.columns["label"]
    usual = next(column.usual_names for column in facts.columns if column.role == "label")
    if others := [
        name for name, pairs in counts.label_candidates.items() if _may_be_label(name, pairs, usual, counts.total)
    ]:
        yield Problem(
            f"The label of {counts.name} may be in the column {shown(label)}, or in {listed(others, 3)}. "
            "data.columns.label settles it.",
            [Fix(f"it is {shown(name)}", {"columns": {"label": name}}) for name in (label, *others[:3])],
        )
    if (
        "text" not in chosen
        and "textPair" not in counts.columns
        and (question := match(["question", "query"], counts.unused_columns))
    ):
        yield Problem(
            f"{counts.name} has the column {shown(question)} beside {shown(text)}, and the model may need both.",
            [
                Fix("it needs both", {"columns": {"text": question, "textPair": text}}),
                Fix(f"it needs {shown(text)} alone", {"columns": {"text": text}}),
            ],
        )
    yield from about_pairs(facts)


def _may_be_label(name: str, pairs: Collection[tuple[str, str]] | None, usual: Sequence[str], row_count: int) -> bool:
    """By its name, or by having a few values that recur. A column that only renames the classes does not count."""
    pairs = {(label_key(value), label_key(label)) for value, label in pairs or ()}
    values, labels = ({pair[side] for pair in pairs} for side in (0, 1))
    if not pairs or len(values) < 2 or len(pairs) == len(values) == len(labels):
        return False
    if match(usual, [name]) or _LABEL_WORDS.search(normalised(name)):
        return True
    are_few = len(values) <= min(_MAX_CANDIDATE_CLASSES, row_count / 4) and not any(map(looks_like_score, values))
    return are_few and not _METADATA.fullmatch(normalised(name))


def _about_missing_labels(facts: Facts) -> Iterator[Problem]:
    data, first = facts.recipe.data, facts.first
    if data.unlabelled is not None:
        return
    markers, others = sorted(facts.unlabelled), facts.labels_in(first).keys()
    names = data.label_names or []
    # Names that leave a marker out say that it is no class, unless there is a name to spare for -1.
    is_settled = len(names) <= len(others) or "-1" not in markers if names else bool(first.class_names)
    if markers and not is_settled:
        count = sum(own.labels[marker] for own in facts.counts.values() for marker in markers)
        where = " and ".join(own.name for own in facts.counts.values() if own.labels.keys() & markers)
        is_scale = markers == ["-1"] and are_integers(others) and (others <= {"0", "1"} or "-2" in others)
        is_class = (
            (is_scale and first.labels["-1"] > MAX_SKIPPED_SHARE * first.total)
            or len(others) < 2
            or bool(others & {"+", "+1"})
        )
        values = [int(marker) if are_integers([marker]) else marker for marker in markers]
        fixes = [Fix("it means no label", {"unlabelled": values}), Fix("it is a class", {"unlabelled": []})]
        yield Problem(
            f"{rows(count)} of {where} {'has' if count == 1 else 'have'} the label {listed(markers)}, which may be a "
            "class, or may mean that there is no label. data.unlabelled settles it.",
            fixes[::-1] if is_class else fixes,
        )
    yield from about_blank_labels(facts)


def _about_values(labels: Counter[str], facts: Facts) -> Iterator[Problem]:
    """Whether the labels are classes at all. Whoever lists them has said that they are."""
    name, keys, names = facts.first.name, in_order(labels), facts.recipe.data.label_names
    column = shown(facts.first.columns["label"])
    if too_many := list(about_too_many(facts)):
        yield from too_many
        return
    if names and len(set(map(key_of_name, names))) < len(names) and len(set(names) & labels.keys()) < len(names):
        yield Problem("data.labelNames has one name twice.")
    unnamed = [key for key in keys if key not in {*(names or []), *map(key_of_name, names or [])}] if names else keys
    if not unnamed or ((names or facts.first.class_names) and are_integers(keys)):
        return
    fixes, otherwise = as_separate_classes(keys)
    if joined := joined_labels(keys):
        yield Problem(
            f"{name} has {rows(sum(labels[key] for key in joined))} with several labels at once, such as "
            f"{shown(joined[0])}. For that, set task: multi-label-classification.{otherwise}",
            fixes,
            can_guess=False,
            task="multi-label-classification",
        )
    elif scores := [key for key in keys if looks_like_score(key)]:
        yield Problem(
            f"The column {column} of {name} holds scores, such as {shown(scores[0])}. For those, "
            f"set task: text-regression.{otherwise}",
            fixes,
            can_guess=False,
            task="text-regression",
        )
    elif labels.total() > _FEW_ROWS and len(keys) > 0.9 * labels.total():
        yield Problem(
            f"Nearly every row of {name} has a label of its own in the column {column} ({listed(keys, 3)}). "
            f"Name a column of classes in data.columns.label.{otherwise}"
        )
    else:
        yield from about_lookalikes(keys, facts)


def _about_classes(classes: Classes, facts: Facts) -> Iterator[Finding]:
    data, labels = facts.recipe.data, classes.labels
    if len(found := facts.labels_in(facts.first)) < 2 and not facts.recipe.training.only_evaluates:
        yield Problem(f"Every example has the label {listed(list(found))}. Two classes are the least.")
    if data.positive_label is not None and positive_class(classes, facts) is None:
        names = listed([label.name for label in labels])
        need = "needs two classes" if len(labels) != 2 else f"is {shown(str(data.positive_label))}"
        yield Problem(f"data.positiveLabel {need}, but the labels are {names}.")
    yield from about_coverage(labels, facts)
    yield from about_weights(labels, facts)
