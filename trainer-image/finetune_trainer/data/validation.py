"""Validates the data before training. Every rule is a pure function of what the readers counted.

A rule gives a `Problem` where the result would be wrong or the data is ambiguous, and the job is then refused.
It gives a `JobWarning` where the result will be right, but disappointing. The rules for all tasks are here, and
each task's reader brings its own.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from finetune_api.base import JsonObject
from finetune_api.kubectl_yaml import dump_line
from finetune_api.recipe import Purpose, Recipe
from finetune_api.status import MAX_WARNING_LENGTH, JobWarning
from finetune_trainer.data.columns import Column, listed, match, shown
from finetune_trainer.data.counts import RowCounts, rows
from finetune_trainer.runtime.errors import InvalidInput

MAX_SKIPPED_SHARE = 0.1
MAX_UNKNOWN_SHARE = 0.5
# Past these shares, the job warns.
MANY_ROWS = 0.05
MANY_TOKENS = 0.05
NO_LABEL = "with no label"


@dataclass(frozen=True)
class Pretrained:
    """What the config and the tokenizer say of the model that a job starts from."""

    name: str
    has_offsets: bool
    head_labels: Sequence[str]
    """The config's `id2label`. Empty if the config is not of a model that has a head for the task."""
    export: JsonObject
    """Its `finetune.json`, if a job of the same task exported it."""
    unknown_share: Mapping[Purpose, float] = field(default_factory=dict)
    """By purpose: the share of unknown tokens in a sample of the texts."""
    settings: JsonObject = field(default_factory=dict)
    """What `Reader.model_settings` gave."""
    has_chat_template: bool = False


@dataclass(frozen=True)
class Facts:
    recipe: Recipe
    columns: Sequence[Column]
    counts: Mapping[Purpose, RowCounts]
    """By purpose, with `train` first."""
    train: Counter[str]
    eval: Counter[str]
    """The examples that will be used, by label."""
    shared: Counter[str]
    """The training rows that the evaluation data has too."""
    unlabelled: Collection[str]
    """The labels whose rows were left out."""
    legacy: bool = False
    """The rows are those of a checkpoint of release 0.3.0, and include the shared ones."""
    model: Pretrained | None = None
    listed: Mapping[Purpose, Counter[str]] = field(default_factory=dict)
    """Where an example can have several labels: those of the examples that will be used."""

    @property
    def first(self) -> RowCounts:
        """Of the training data, or without any of the evaluation data."""
        return next(iter(self.counts.values()))

    @property
    def evaluated_export(self) -> JsonObject:
        """The model's `finetune.json` if the job only evaluates, and so keeps those settings. Otherwise empty."""
        return self.model.export if self.model and self.recipe.training.only_evaluates else {}

    def by_label(self, purpose: Purpose) -> Counter[str]:
        """Counts an example under each of its labels."""
        return self.listed.get(purpose, self.train if purpose == "train" else self.eval)

    def labels_in(self, counts: RowCounts) -> Counter[str]:
        return Counter({label: count for label, count in counts.labels.items() if label not in self.unlabelled})


@dataclass(frozen=True)
class Fix:
    condition: str
    """Completes "If ..."."""
    fields: JsonObject
    """Of `recipe.data`."""

    def __str__(self) -> str:
        return f"If {self.condition}, set:\n    {dump_line({'data': self.fields})}"


@dataclass(frozen=True)
class Problem:
    message: str
    fixes: Sequence[Fix] = ()
    """The likeliest first."""
    can_guess: bool = True
    """Whether `finetune init` may write the first fix, and say so."""
    task: str | None = None
    """Another task that the data fits."""


Finding = Problem | JobWarning


class InvalidData(InvalidInput):
    def __init__(self, problems: Sequence[Problem]) -> None:
        texts = ["\n  ".join([problem.message, *map(str, problem.fixes)]) for problem in problems]
        numbered = "".join(f"\n({number}) {text}" for number, text in enumerate(texts, 1))
        super().__init__(f"The data has {len(texts)} problems.{numbered}" if texts[1:] else texts[0])
        self.problems = problems


def warning(reason: str, message: str) -> JobWarning:
    """Keeps the end of a long message, which says what to change."""
    if len(message) > MAX_WARNING_LENGTH:
        message = f"{message[: MAX_WARNING_LENGTH - 303]}...{message[-300:]}"
    return JobWarning(reason=reason, message=message)


def check(facts: Facts, task_rules: Callable[[Facts], Iterable[Finding]]) -> list[JobWarning]:
    """Raises InvalidData with all the problems at once, or returns the warnings."""
    findings = [
        found for counts in facts.counts.values() for found in (*about_cells(counts), *_about_rows(counts, facts))
    ]
    return raise_problems([*findings, *task_rules(facts), *_about_splits(facts), *_about_tokens(facts)])


def raise_problems(findings: Sequence[Finding]) -> list[JobWarning]:
    """Returns the warnings if there is no problem."""
    if problems := [found for found in findings if isinstance(found, Problem)]:
        raise InvalidData(problems)
    return [found for found in findings if isinstance(found, JobWarning)]


def about_cells(counts: RowCounts) -> Iterator[Finding]:
    """The rules that also hold for a file to predict on."""
    if counts.malformed:
        yield Problem(
            f"{counts.name} has {rows(counts.malformed.count)} whose cells do not match its columns. The first is at "
            f"{counts.malformed.first}. A text that holds the separator or a line break needs quotes, "
            "and a column needs a name."
        )
    if counts.utf8_files:
        yield Problem(
            f"{listed(counts.utf8_files)} is UTF-8, which the encoding that is set would garble. "
            "Save all files as UTF-8, and set no encoding."
        )
    if counts.odd_ids:
        yield warning(
            "AmbiguousIds",
            f"{counts.name} has {' and '.join(counts.odd_ids.described())}. Predictions cannot be matched to rows by "
            f"such ids. Make the column {shown(counts.columns.get('id', 'id'))} unique, or rename it to get positions.",
        )


def _about_keys(counts: RowCounts, facts: Facts) -> Iterator[Problem]:
    """A row that lacks a value may well have a field of its own, such as a note, so that alone is no problem."""
    data, columns = facts.recipe.data, {column.role: column for column in facts.columns}
    for (role, key), found in counts.elsewhere.items():
        if columns[role].is_text:
            is_likely = found.lacks_key and isinstance(found.value, str) and " " in found.value.strip()
        else:
            is_expected = data.unlabelled is not None or data.blank_answers
            is_likely = str(found.value) in counts.labels or (found.lacks_key and not is_expected)
        if is_likely or match(columns[role].usual_names, [key]):
            yield Problem(
                f"{counts.name} has {rows(found.count)} with no {shown(counts.columns[role])} but with {shown(key)} "
                f"(first at {found.first}). Use one name for the {role} in all rows, with null where there is none."
            )


def _about_rows(counts: RowCounts, facts: Facts) -> Iterator[Finding]:
    skipped = [*counts.unlabelled.described(), *counts.unusable.described()]
    yield from itertools.islice(_about_keys(counts, facts), 3)
    if not counts.kept and not counts.malformed:
        yield Problem(f"{counts.name} has no usable rows: it has {' and '.join(skipped)}.")
    elif counts.unusable.total > max(1, MAX_SKIPPED_SHARE * (counts.kept + counts.unusable.total)):
        yield Problem(
            f"{counts.name} has too many rows that cannot be used: {' and '.join(counts.unusable.described())}, "
            f"of {counts.total:,}. Fix or remove them."
        )
    elif lost := sorted(counts.unusable_labels - counts.labels.keys() - set(facts.unlabelled)):
        yield Problem(
            f"{counts.name} would lose the class {listed(lost)}, which is only among the "
            f"{' and '.join(counts.unusable.described())}. Fix or remove them."
        )
    elif counts.total - counts.kept > MANY_ROWS * counts.total:
        message = f"{counts.name} has {' and '.join(skipped)}, of {counts.total:,}. Complete them to have them used."
        yield warning("RowsLeftOut", message)


def about_blank_labels(facts: Facts) -> Iterator[Problem]:
    """Many rows with no label may mean that the labels are in another column."""
    for own in facts.counts.values() if facts.recipe.data.unlabelled is None else ():
        if (blank := own.unlabelled.count(NO_LABEL)) > MAX_SKIPPED_SHARE * own.total and own.kept:
            yield Problem(
                f"{own.name} has {rows(blank)} with no label, of {own.total:,} (first at "
                f"{own.unlabelled[NO_LABEL].first}). That is over a tenth, and data.unlabelled is not set.",
                [Fix("they are to be skipped", {"unlabelled": [""]})],
            )


def about_blank_lists(facts: Facts, what: str) -> Iterator[Problem]:
    """Where a row can rightly have no labels, a blank is ambiguous. An empty list is not."""
    for own in facts.counts.values() if facts.recipe.data.unlabelled is None else ():
        if blank := own.unlabelled.get(NO_LABEL):
            yield Problem(
                f"{own.name} has {rows(blank.count)} whose {what} are blank, of {own.total:,} (first at {blank.first})"
                ". data.unlabelled says what that means.",
                [
                    Fix(f"they have no {what}", {"unlabelled": []}),
                    Fix("nobody has labelled them yet", {"unlabelled": [""]}),
                ],
            )


def about_offsets(facts: Facts, task: str) -> Iterator[Problem]:
    if facts.model and not facts.model.has_offsets:
        yield Problem(
            f"The tokenizer of {facts.model.name} does not say where its tokens lie in the text, "
            f"which {task} needs. Choose a model that has a tokenizer.json."
        )


def _about_splits(facts: Facts) -> Iterator[Finding]:
    data, shared, train = facts.recipe.data, facts.shared.total(), facts.first.name
    if not facts.first.kept:
        return
    if data.eval_fraction and not facts.eval:
        yield Problem(
            f"data.evalFraction cannot split {train}: equal texts or contexts stay together, and each class keeps "
            "one for training. Add rows, or give data.eval."
        )
    if not shared:
        return
    overlap = f"{rows(shared)} of {train} {'is' if shared == 1 else 'are'} also in the evaluation data"
    if facts.legacy:
        yield warning(
            "EvaluationOverlap",
            f"{overlap}, and the checkpoint of release 0.3.0 was trained on that. The scores are too high. "
            "Choose another output to train without.",
        )
        return
    lost = [label for label, count in facts.shared.items() if count == facts.first.labels[label]]
    if not facts.train or lost:
        loss = f"no row of the class {listed(lost)}" if facts.train else "no row"
        yield Problem(
            f"{overlap}, {data.name_of('eval')}, which leaves {loss} to train on. "
            "Give data.eval rows of its own, or replace it with:\n    data: {evalFraction: 0.1}"
        )
    elif shared > MANY_ROWS * facts.first.kept:
        yield warning(
            "RowsLeftOut", f"{overlap}, and so left out of training. Keep the rows of data.train and data.eval apart."
        )


def _about_tokens(facts: Facts) -> Iterator[Finding]:
    if facts.model and facts.model.unknown_share:
        purpose, share = max(facts.model.unknown_share.items(), key=lambda item: item[1])
        message = (
            f"The tokenizer of {facts.model.name} does not know {share:.0%} of the tokens in "
            f"{facts.counts[purpose].name}. Choose a model for that language, "
            "such as FacebookAI/xlm-roberta-base, or check data.encoding."
        )
        if share > MANY_TOKENS:
            yield Problem(message) if share > MAX_UNKNOWN_SHARE else warning("UnknownTokens", message)
