"""The rules of `data.validation` for question answering: what a missing answer means."""

from collections.abc import Iterator

from finetune_trainer.data.columns import match
from finetune_trainer.data.counts import rows
from finetune_trainer.data.validation import Facts, Finding, Fix, Problem, about_offsets, warning

BLANK = "with a blank answer"
UNANSWERABLE = "with no answer in the context"


def may_abstain(facts: Facts) -> bool:
    """An export that is only evaluated answers as it does in `finetune predict`."""
    return bool(facts.evaluated_export.get("mayAbstain", UNANSWERABLE in facts.first.noted))


def rules(facts: Facts) -> Iterator[Finding]:
    yield from about_offsets(facts, "question answering")
    for counts in facts.counts.values():
        if BLANK in counts.unlabelled and facts.recipe.data.blank_answers is None:
            blank = counts.unlabelled[BLANK]
            fixes = [
                Fix("nobody has answered them yet", {"blankAnswers": "unlabelled"}),
                Fix("their contexts hold no answer", {"blankAnswers": "unanswerable"}),
            ]
            yield Problem(
                f"{counts.name} has {rows(blank.count)} {BLANK}, of {counts.total:,} (first at {blank.first}). "
                "data.blankAnswers says what that means.",
                fixes[::-1] if match(["is_impossible"], counts.unused_columns) else fixes,
            )
        if 0 < counts.kept == counts.noted.count(UNANSWERABLE):
            yield Problem(f"No question in {counts.name} has an answer, so it cannot be scored or learnt from.")
    if (held_out := facts.counts.get("eval")) and UNANSWERABLE in held_out.noted and not may_abstain(facts):
        yield warning(
            "ClassMissing",
            f"{held_out.name} has {rows(held_out.noted.count(UNANSWERABLE))} {UNANSWERABLE}, and the model gets those "
            "wrong, as it is trained on no such question. Add some to the training data.",
        )
