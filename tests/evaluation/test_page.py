"""The report in a real browser, opened from disk."""

import shutil

import pytest

import genbatch
from tests.evaluation.conftest import HOSTILE
from tests.evaluation.support import DRAW, green, lose_rows_from_4, make_run, red

pytestmark = pytest.mark.browser
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report that has been moved, and fails on any error or any request that leaves its folder."""
    page, problems, folder = browser.new_page(), [], tmp_path / "moved"
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(folder.as_uri()) or problems.append(request.url)
    )

    def open_report(directory):
        genbatch.open_sweep(directory).report(tmp_path / "report").parent.rename(folder)
        page.goto((folder / "index.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not problems


def prompts(page):
    return page.locator("#grid .prompt").all_text_contents()


def test_a_scored_sweep_can_be_charted_searched_filtered_and_ranked(swept, visit):
    sweep = genbatch.open_sweep(swept)
    sweep.score(green)
    sweep.score(red)
    page = visit(swept)
    assert page.locator("#grid img").count() == 48 and page.locator("#chart circle").count() == 4
    assert page.locator("#legend span").all_text_contents() == ["dit.steps=4", "dit.steps=8"]
    low, high = page.locator("#chart .series-0 circle").evaluate_all(
        "all => all.map(c => c.cy.baseVal.value)"
    )
    assert high < low
    page.select_option("#axis", label="dit.steps")
    assert page.locator("#legend span").all_text_contents() == ["dit.guidance=2", "dit.guidance=10"]

    page.select_option("#metric", label="red")
    page.select_option("#order", "highest")
    means = sweep.to_pandas().groupby("prompt")["score.red"].mean()
    assert prompts(page) == list(means.sort_values(ascending=False).index)

    page.fill("#search", "KITE")
    assert len(prompts(page)) == 2
    page.get_by_label("tag").select_option(label="two")
    assert prompts(page) == ["a cup left of a kite"]
    assert "where tag is two" in page.text_content("#summary-note")


def test_a_single_run_is_charted_against_a_column_of_its_input(drawn, visit):
    genbatch.open_run(drawn).score(lambda row: len(row["include"]))
    page = visit(drawn)
    assert page.locator("#chart circle title").all_text_contents() == ["one: 1.000", "two: 1.250"]
    assert page.locator("#summary td:first-child").all_text_contents() == ["all rows", "one", "two"]


def test_a_thumbnail_opens_at_full_size_and_arrows_compare_points(tmp_path, visit):
    settings = ("-m", *DRAW, "dit.size=512x400", "dit.steps=2,3", f"seed={2**60 + 1}")
    page = visit(make_run(tmp_path / "run", [{"prompt": "a"}, {"prompt": "b"}], *settings))
    width = "async image => (await image.decode(), image.naturalWidth)"
    assert page.locator("#grid img").first.evaluate(width) == 320
    page.locator(".tile").first.click()
    assert page.locator("#stage img").evaluate(width) == 512
    assert str(2**60 + 1) in page.text_content("#details")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowDown")
    assert "dit.steps=3 prompt=b seed=" in page.text_content("#command")
    page.keyboard.press("Escape")
    assert not page.is_visible("#viewer")


def test_an_unfinished_run_shows_its_gaps_and_its_prompts_stay_text(rough, visit):
    lose_rows_from_4(rough)
    page = visit(rough)
    assert "2 failed · 4 missing" in page.text_content("#totals") and not page.is_visible("#scores")
    assert prompts(page)[2] == HOSTILE
    page.locator(".tile").nth(4).click()
    assert HOSTILE in page.text_content("#details") and page.title() == "rough · genbatch"
    page.keyboard.press("Escape")
    page.select_option("#status", "failed")
    assert prompts(page) == ["refuse"] and "it asked for that" in page.text_content(".tile.failed")
    page.select_option("#status", "missing")
    page.locator(".tile.missing").first.click()
    assert "Finish the run" in page.text_content("#details")


def test_a_text_run_shows_its_replies_and_what_has_no_score(answered, visit):
    with pytest.warns():
        genbatch.open_run(answered).score("exact", reference="answer")
    page = visit(answered)
    assert page.locator(".words").all_text_contents() == [" Paris.", "5", "kitten", "nothing"]
    assert "0.333*" in page.text_content("#summary")
    page.select_option("#status", "unscored")
    assert prompts(page) == ["say nothing"]


def test_ten_thousand_images_are_shown_a_page_at_a_time(tmp_path, visit):
    rows = [{"prompt": f"picture number {number}."} for number in range(2500)]
    page = visit(make_run(tmp_path / "run", rows, *DRAW, "samples=4"))
    assert page.locator("#grid img").count() == 400
    page.click("#next")
    assert page.text_content("#count") == "101–200 of 2,500 prompts"
    page.fill("#search", "number 2499.")
    assert prompts(page) == ["picture number 2499."]
