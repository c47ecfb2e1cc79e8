"""`report.html`, in a real browser."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from selenium import webdriver

from finetune_trainer.export import model as export
from finetune_trainer.export.report import report_of, report_page
from jobs import EXAMPLES, distinct_reviews
from training import recipe_for, run_here

pytestmark = pytest.mark.integration

MARKUP = "</td><script>document.title='run'</script><img src=x>{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    for argument in ["--headless", "--disable-dev-shm-usage", *offline, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(argument)
    driver = shutil.which("chromedriver")
    assert driver, "`make test-servers` installs chromium and its driver"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def opened(browser, folder, small, rows, task="text-classification"):
    run_here(folder, recipe_for(folder, small, rows, task, {"evalFraction": 0.4}, maxSteps=2))
    browser.get((folder / "out/report.html").as_uri())
    for width in (500, 1280):
        browser.set_window_size(width, 900)
        assert browser.execute_script(
            "const page = document.documentElement; return page.scrollWidth <= page.clientWidth"
        )
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True]
    assert browser.find_elements("css selector", "script, a, [src]:not([src^='data:'])") == []
    assert browser.get_log("browser") == []
    return json.loads((folder / "out/report.json").read_text())


def cells(browser, section):
    rows = f"document.querySelectorAll('#{section} tbody tr')"
    return browser.execute_script(f"return [...{rows}].map(row => [...row.cells].map(cell => cell.innerText.trim()))")


def test_two_classes_have_a_matrix_and_texts_stay_text(browser, tmp_path, small):
    rows = [
        {"text": f"{row['text']} " * 5 + MARKUP, "label": MARKUP if row["label"] else "b"}
        for row in distinct_reviews(60)
    ]
    report = opened(browser, tmp_path, small, rows)
    assert browser.title == "job: evaluation report"
    matrix = cells(browser, "confusions")
    assert [row[0] for row in matrix] == [MARKUP, "b"]
    assert sum(int(cell) for row in matrix for cell in row[1:]) == report["evalExamples"]
    assert (int(matrix[0][1]) + int(matrix[1][2])) / report["evalExamples"] == pytest.approx(
        report["metrics"]["accuracy"], abs=1e-5
    )
    assert report["mistakes"]
    assert [row[1] for row in cells(browser, "mistakes")] == [rows[one["id"]]["text"] for one in report["mistakes"]]
    assert len(cells(browser, "thresholds")) == 9


def test_77_classes_have_a_list_of_confusions_and_a_million_rows_add_nothing(browser, tmp_path, small, monkeypatch):
    runs = []
    monkeypatch.setattr(export, "report_of", lambda run: runs.append(run) or report_of(run))
    rows = [row | {"label": f"a_long_name_of_an_intent_{n % 77}"} for n, row in enumerate(distinct_reviews(1000))]
    opened(browser, tmp_path, small, rows)
    assert (len(cells(browser, "classes")), len(cells(browser, "confusions"))) == (77, 20)

    (run,) = runs
    times = 10**6 // len(run.scores.outcomes) + 1
    examples = run.data.eval_examples.select(list(range(len(run.scores.outcomes))) * times)
    large = replace(
        run,
        scores=replace(run.scores, outcomes=run.scores.outcomes * times),
        data=replace(run.data, eval_examples=examples),
    )
    assert len(report_page(report_of(large), None)) < 1.1 * len(report_page(report_of(run), None)) < 100_000


@pytest.mark.parametrize("task", [task for task in EXAMPLES if task != "text-classification"])
def test_every_task_shows_its_scores_and_mistakes(browser, tmp_path, model_for, task):
    small = model_for(task)
    report = opened(browser, tmp_path, small, EXAMPLES[task](60), task)
    shown = [float(row[1].replace(",", "")) for row in cells(browser, "scores")]
    assert shown == pytest.approx(list(report["metrics"].values()), abs=1e-3)
    assert len(cells(browser, "mistakes")) == len(report["mistakes"]) > 0
