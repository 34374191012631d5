"""The report in a real browser, opened from disk."""

import functools
import math
import shutil
from urllib.parse import parse_qsl, urlencode

import pytest
from PIL import Image, ImageColor

from jobs import report, score
from tests.evaluation import report_runs as runs
from tests.evaluation.report_runs import HOSTILE
from tests.evaluation.support import page_data, run_main

pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("ignore:The inputs differ|.* have no score")]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WIDE = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 390, "height": 760}, "is_mobile": True, "has_touch": True}
# Whether the middle and the top corners of an element are on the screen, with nothing over them.
IS_SEEN = """node => {
    const {left, right, top, bottom} = node.getBoundingClientRect();
    const spots = [[left + 4, top + 4], [right - 4, top + 4], [(left + right) / 2, (top + bottom) / 2]];
    return spots.every(spot => node.contains(document.elementFromPoint(...spot)));
}"""
# What a change of size has made stale is drawn again in the next frame.
NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
PATIENCE = 300_000  # Milliseconds. Only a test that fails waits so long.


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A recipe's report, made once and then moved, as if it had been sent to a colleague."""

    @functools.cache
    def build(recipe):
        root = tmp_path_factory.mktemp(recipe.__name__)
        assert run_main(report, *recipe(root), "--to", root / "report") == 0
        return (root / "report").rename(root / "moved")

    return build


@pytest.fixture
def visit(browser, built):
    """Opens a recipe's report, and fails on any error or any request that leaves its folder."""
    pages, problems = [], []

    def open_report(recipe, screen=WIDE, **view):
        folder, page = built(recipe), browser.new_page(**screen)
        pages.append(page)
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda asked: asked.url.startswith(folder.as_uri()) or problems.append(asked.url))
        page.goto(f"{(folder / 'index.html').as_uri()}#{urlencode(view)}")
        page.evaluate(NEXT_FRAME)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert not problems


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def prompts(page):
    return texts(page, "#grid .prose.prompt")


def found(page, words):
    page.fill("#search", words)
    return page.locator("#grid tbody tr").count()


def boxes(page, selector):
    page.locator(selector).evaluate_all("all => Promise.all(all.map(node => node.decode?.()))")
    return [each.bounding_box() for each in page.locator(selector).all()]


def is_seen(page, selector):
    return page.locator(selector).first.evaluate(IS_SEEN)


def tap(page, selector, *, until):
    """The browser makes a click of a tap only after it has answered the touch."""
    page.tap(selector)
    page.wait_for_selector(until, state="attached")


def swipe(page, start, end):
    """A real touch would turn into a long press on a busy machine."""
    for kind, field, x in [("touchstart", "touches", start), ("touchend", "changedTouches", end)]:
        page.dispatch_event("#stage", kind, {field: [{"identifier": 0, "clientX": x, "clientY": 250}]})


def address(page):
    """`page.url` hears of a change later than the page makes it."""
    return page.evaluate("location.hash")


def back(page):
    page.evaluate("new Promise(done => (addEventListener('popstate', () => done()), history.back()))")


def table(page):
    return [
        [" ".join(cell.split()) for cell in row.locator(":scope > :visible").all_inner_texts()]
        for row in page.locator("#summary tbody tr").all()
    ]


def dots(page):
    return page.locator("#chart circle").evaluate_all(
        "all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])"
    )


def test_the_best_point_is_said_in_words_over_a_sorted_table_of_paired_gaps(visit, built, capsys):
    page = visit(runs.sweep)
    verdict = page.text_content("#verdict")
    assert verdict == "dit.guidance=2 is best on 8 shared prompts, but is not told apart from dit.guidance=3."
    assert is_seen(page, "#verdict") and texts(page, "#grid thead th:has(.badge) .point") == [
        "dit.guidance 2"
    ]
    # The own intervals of 2 and 1 overlap, and their paired gap tells them apart.
    assert [row[:3] for row in table(page)] == [
        ["2", "140.800 [120.322, 161.278]", "best"],
        ["3", "140.300 [118.921, 161.679]", "-0.500 [-3.628, +2.628] not told apart"],
        ["1", "138.300 [117.915, 158.685]", "-2.500 [-2.947, -2.053] worse"],
        ["4", "107.300 [88.870, 125.730]", "-33.500 [-35.548, -31.452] worse"],
    ]
    run_main(
        score,
        built(runs.sweep).with_name("sweep"),
        "--scorer",
        "tests.evaluation.report_engine.quality",
        "--name",
        "aesthetic",
    )
    printed = capsys.readouterr().out
    assert verdict in printed and "-2.500 [-2.947, -2.053]" in printed

    page.get_by_label("tag").select_option(label="tag: discs")
    assert page.text_content("#verdict").startswith("Where tag is discs: dit.guidance=2 is best on 4 shared")


def test_a_second_setting_makes_a_line_for_each_of_its_values(visit):
    page = visit(runs.two_settings)
    assert texts(page, "#legend span") == ["dit.steps=4", "dit.steps=8"]
    assert "dit.guidance: log scale" in texts(page, "#chart text")
    (low, _), (middle, _), (high, _) = dots(page)[:3]
    assert middle - low == pytest.approx(high - middle, abs=0.1)
    page.select_option("#axis", label="dit.steps")
    assert texts(page, "#legend span") == [f"dit.guidance={value}" for value in (1, 10, 100)]


def test_the_table_hides_no_row_and_a_single_run_is_charted_by_a_column(visit):
    page = visit(runs.long)
    assert [row[0] for row in table(page)] == ["all rows", *map(str, range(30))]
    assert page.locator("#summary").evaluate("t => t.parentNode.scrollHeight <= t.parentNode.clientHeight")
    assert len(dots(page)) == 30


def test_no_point_is_best_across_different_prompts_but_they_stand_side_by_side(visit):
    page = visit(runs.prompt_sweep)
    assert page.text_content("#verdict").startswith("Not ranked") and not page.locator(".badge").count()
    assert page.locator("#grid tbody tr").count() == 1 and page.locator("#grid img").count() == 2
    assert [text.split("shiny ")[1] for text in texts(page, "#grid td .prompt")] == [
        "green stars at night",
        "red stars at night",
    ]
    assert "1 of 1 rows are matched" in page.text_content("#notes")


def test_runs_whose_files_differ_by_a_line_and_a_column_are_lined_up(visit):
    page = visit(runs.two_runs)
    assert "8 of 9 rows are matched by prompt" in page.text_content("#notes")
    rows = page.locator("#grid tbody tr").all()
    assert [row.locator("img").count() for row in rows] == [2] * 8 + [1]
    assert prompts(page)[8] == "a new line" and "Not in this run" in rows[8].text_content()
    assert "on 8 shared prompts" in page.text_content("#verdict")
    page.locator(".tile").first.click()
    page.keyboard.press("ArrowRight")
    assert "row 1" in page.text_content("#details") and "checked" in page.text_content("#details")
    page.keyboard.press("Escape")
    page.select_option("#status", "shared")
    assert len(prompts(page)) == 8


def test_an_address_names_the_runs_own_row_so_other_runs_cannot_shift_it(visit):
    page = visit(runs.two_runs)
    page.click("#tile-0-1-0")
    view = dict(parse_qsl(address(page)[1:]))
    assert view["row"] == "1" and "row 1" in page.text_content("#details")
    assert visit(runs.two_runs, **view | {"row": 0}).text_content("#viewed .prompt") == "a new line"


def test_a_short_trial_is_marked_and_kept_off_the_curve_and_no_filter_hides_it(visit):
    page = visit(runs.trial)
    assert "dit.guidance=4 has scores for only 2 of 8 prompts" in page.text_content("#verdict")
    assert len(page.get_attribute("#chart polyline", "points").split()) == 2
    assert texts(page, "#chart .partial") == ["dit.guidance=4: 80.300 on 2 prompts"]
    assert texts(page, "#legend span") == ["on fewer samples"]
    assert texts(page, "#grid .standing")[2] == "quality 80.300 on 2 prompts"
    page.get_by_label("tag").select_option(label="tag: discs")
    assert table(page)[2][:3] == ["4", "–", "not ranked"]


def test_a_score_that_no_sample_has_is_not_charted_or_opened_first(visit):
    page = visit(runs.trial)
    assert page.locator("#metric :checked").text_content() == "quality"
    page.select_option("#metric", label="broken")
    assert page.text_content("#verdict") == "No sample has a score for broken."
    assert texts(page, "#chart text") == ["Nothing to chart"]


def test_the_view_outlives_a_reload_and_goes_with_the_address(visit):
    def seen(page):
        chosen = page.locator("select, #search").evaluate_all("all => all.map(control => control.value)")
        return chosen, prompts(page), page.text_content("#count"), page.text_content("#viewed")

    page = visit(runs.long)
    page.fill("#search", "question number")
    page.get_by_label("half", exact=True).select_option(label="half: odd")
    page.select_option("#order", "highest")
    page.select_option("#axis", label="half")
    page.click("#next")
    page.locator(".tile").nth(3).click()
    before = seen(page)
    assert before[2] == "101–200 of 225 prompts" and before[1][3] in before[3]
    page.reload()
    assert seen(page) == before and page.is_visible("#viewer")
    assert seen(visit(runs.long, **dict(parse_qsl(address(page)[1:])))) == before


def test_back_undoes_one_step_and_the_controls_show_what_is_applied(visit):
    page = visit(runs.sweep)
    page.select_option("#metric", label="passes")
    page.get_by_label("tag").select_option(label="tag: stars")
    page.locator("#search").press_sequentially("red")
    page.locator(".tile").first.click()
    page.keyboard.press("ArrowRight")
    back(page)
    assert not page.is_visible("#viewer") and prompts(page) == ["three red stars"]
    back(page)
    assert page.input_value("#search") == "" and len(prompts(page)) == 4
    page.goto("about:blank")
    page.go_back()
    assert texts(page, "#filters :checked") == ["tag: stars"] and len(prompts(page)) == 4
    back(page)
    assert page.get_by_label("tag").input_value() == "" and len(prompts(page)) == 8
    assert page.locator("#metric :checked").text_content() == "passes"


def test_an_address_that_names_nothing_here_shows_the_whole_report(visit):
    wrong = {"status": "constructor", "order": "__proto__", "where.tag": "x", "score": "y", "against": "z"}
    page = visit(runs.sweep, **wrong, page=99, row=3, point="dit.guidance=2", sample=2)
    assert len(prompts(page)) == 8 and len(dots(page)) == 4 and not page.is_visible("#viewer")


def test_users_text_stays_text_on_the_page_and_in_the_address(visit):
    page = visit(runs.failures, search=HOSTILE, **{"where.tag": HOSTILE})
    assert prompts(page) == ["fine", "refuse", HOSTILE]
    page.locator(".tile").last.click()
    page.reload()
    assert page.input_value("#search") == HOSTILE == page.text_content("#viewed .prompt")
    assert len(prompts(page)) == 3 and page.title() == "failures · genbatch" and "<" not in address(page)


def test_failed_and_missing_samples_say_why_and_what_to_do(visit):
    page = visit(runs.failures)
    assert "4 failed · 4 missing" in page.text_content("#totals") and not page.is_visible("#scores")
    assert "refused (4)" in page.text_content("#notes")
    page.get_by_role("button", name="4 failed").click()
    assert prompts(page) == ["refuse"] * 2 and "it asked for that" in page.text_content(".tile.failed")
    page.select_option("#status", "missing")
    page.locator(".tile.missing").first.click()
    assert "Finish the run" in page.text_content("#details")


def test_a_thumbnail_opens_at_full_size_with_the_command_that_redoes_it(visit):
    page = visit(runs.failures)
    width = "async image => (await image.decode(), image.naturalWidth)"
    assert page.locator("#grid img").first.evaluate(width) == 320
    page.locator(".tile").first.click()
    assert page.locator("#stage img").evaluate(width) == 512
    assert page.text_content("#command").endswith(f"dit.size=512x400 prompt=fine seed={2**60 + 1}")
    assert f"seed={2**60 + 1}" in texts(page, "#details details pre")[1].splitlines()


def test_each_point_shows_its_own_input_and_marks_one_that_has_changed_or_gone(visit, built):
    def inputs(row):
        tiles = page.locator(f"#grid tbody tr:nth-child({row}) .input").all()
        return [
            colour(tile) if tile.locator("img").count() else tile.locator(".face").inner_text()
            for tile in tiles
        ]

    def colour(tile):
        with Image.open(built(runs.edits) / tile.locator("img").get_attribute("src")) as image:
            pixel = image.getpixel((0, 0))
        return next(
            name for name in ("grey", "yellow", "purple") if math.dist(pixel, ImageColor.getrgb(name)) < 9
        )

    page = visit(runs.edits)
    assert list(map(inputs, (1, 2, 3, 4))) == [
        ["grey"],
        ["yellow", "purple"],
        ["yellow", "Changed since the run"],
        ["yellow", "Gone since the run"],
    ]
    page.locator(".tile.lost").first.click()
    assert page.text_content("#stage .lost") == "Changed since the run"


def test_checkpoints_make_a_curve_by_step_and_can_be_charted_against_cost(visit, built):
    page = visit(runs.checkpoints, {"viewport": {"width": 2400, "height": 900}})  # With room for every tick.
    assert texts(page, "#chart .tick") == ["base", "100", "200", "1000", "final"]
    (first, _), (second, _), (third, _), (base, _), _ = dots(page)
    assert (third - first) / (second - first) == pytest.approx(9, rel=0.01) and base > third
    assert len(page.get_attribute("#chart polyline", "points").split()) == 3
    assert [y for _, y in dots(page)] == sorted((y for _, y in dots(page)), reverse=True)

    page.select_option("#axis", label="device-seconds")
    costs = sorted(point["seconds"] for point in page_data(built(runs.checkpoints))["points"])
    origin = float(page.get_attribute("#chart .rule", "x1"))
    across = [x - origin for x, _ in dots(page)]
    assert [x / across[-1] for x in across] == pytest.approx([cost / costs[-1] for cost in costs], abs=0.001)

    # The three best points lie almost on one spot, which has room for two names.
    page.evaluate("report.points.forEach((point, n) => (point.seconds = [10, 1, 5, 9.9, 10.1][n]))")
    page.evaluate("renderChart()")
    assert {"base", "final"} <= set(texts(page, "#chart .name"))


def test_an_edit_stands_beside_its_input_and_mask_at_one_size(visit):
    page = visit(runs.inpainting)
    assert texts(page, ".input .foot") == ["input", "mask"]
    page.locator(".tile.image").click()
    assert texts(page, "#stage figcaption") == ["input", "mask", "output"]
    for selector in ("#grid img", "#stage img"):
        first, *others = boxes(page, selector)
        for other in others:
            assert other["x"] >= first["x"] + first["width"] > first["x"] + 150
            assert other | {"x": 0} == pytest.approx(first | {"x": 0}, abs=1)


def test_a_caption_stands_beside_its_picture_and_its_reference(visit):
    page = visit(runs.captions)
    assert texts(page, "#grid .reference .prose") == ["A plain wall.", "A plain sky."]
    assert found(page, "plain sky") == 1
    page.locator(".tile.text").first.click()
    (picture,), (words,) = boxes(page, "#stage img"), boxes(page, "#stage .dialogue")
    assert picture["x"] + picture["width"] <= words["x"] and picture["width"] == pytest.approx(
        words["width"], abs=1
    )
    assert texts(page, "#stage .prose") == ["What is this?", "large has an answer.", "A plain sky."]


def test_turns_tool_calls_and_references_are_shown_and_searched(visit):
    page = visit(runs.chats)
    assert [found(page, words) for words in ("trams lisbon", "tagus", "oslo", "bergen")] == [1, 1, 1, 1]
    assert page.text_content(".tile .prose") == 'weather({"city": "Bergen"})'
    found(page, "")
    page.locator(".tile").nth(2).click()
    assert texts(page, "#stage .caption") == ["user", "assistant", "tool", "output"]
    assert texts(page, "#stage .prose") == ["red", 'weather({"city": "Oslo"})', "blue", "Take an umbrella."]
    page.keyboard.press("ArrowUp")
    assert texts(page, "#stage .prose")[-4:] == [
        "Enjoy the trams.",
        "Which river?",
        "The Douro.",
        "The Tagus.",
    ]


@pytest.mark.parametrize("recipe", [runs.two_runs, runs.edits, runs.captions, runs.chats, runs.prompt_sweep])
def test_nothing_is_wider_than_a_phone(visit, recipe):
    page = visit(recipe, PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    tap(page, ".tile >> nth=-1", until="#viewer[open]")
    assert page.locator("#panes").evaluate("panes => panes.scrollWidth") == 390


def test_a_phone_keeps_the_prompt_in_view_and_steps_by_touch(visit):
    page = visit(runs.sweep, PHONE)
    tile = page.locator("#tile-2-2-0")
    tile.evaluate("tile => scrollBy(0, tile.getBoundingClientRect().top - 100)")
    assert is_seen(page, "#grid tr:nth-child(3) .prompt")
    tap(page, "#tile-2-2-0", until="#viewer[open]")
    assert page.locator("#viewer").bounding_box() == {"x": 0, "y": 0, **PHONE["viewport"]}
    assert all(min(box["width"], box["height"]) >= 44 for box in boxes(page, "#steps button, #close"))
    tap(page, "#next-point", until="#viewed .point[title='dit.guidance=4']")
    tap(page, "#next-sample", until="#viewed :text('sample 1')")
    page.locator("#command").scroll_into_view_if_needed()
    assert is_seen(page, "#viewed .prompt") and "dit.guidance 4sample 1" in page.text_content("#viewed")
    swipe(page, 100, 300)
    assert "dit.guidance 3sample 1" in page.text_content("#viewed")
    tap(page, "#close", until="#viewer:not([open])")
    assert is_seen(page, "#tile-2-2-1")


def test_disagreement_is_by_spread_when_one_point_fails_everywhere(visit):
    page = visit(runs.sweep, score="passes", order="spread")
    assert prompts(page)[:2] == ["three green discs", "three blue discs"]
    page.select_option("#metric", label="aesthetic")
    page.select_option("#order", "highest")
    assert prompts(page) == [row["prompt"] for row in reversed(runs.SHAPES)]


def test_numbers_are_legible_and_long_labels_are_distinct(visit):
    page = visit(runs.chats)
    (number,), (flag,) = (boxes(page, f"#tile-3-0-0 {part}") for part in (".score", ".flag"))
    assert page.text_content("#tile-3-0-0 .score") == "175.8" and number["x"] + number["width"] <= flag["x"]
    page = visit(runs.sweep, score="tiny")
    assert texts(page, ".score")[:4:2] == ["0.0002", "0.0003"]
    assert [row[1].split()[0] for row in table(page)] == ["0.00085", "0.00075", "0.00065", "0.00055"]
    assert texts(visit(runs.checkpoints), "#grid thead .point") == [
        f"dit.model {name}"
        for name in ("base", "checkpoint-100", "checkpoint-200", "checkpoint-1000", "final")
    ]
    labels = [row[0] for row in table(visit(runs.prompt_sweep))]
    assert labels == ["…green…", "…red…"]
    assert texts(visit(runs.long), "#grid tbody th .quiet")[1] == "id 1 · tag 1 · half odd"
    assert (
        visit(runs.trial, **{"where.note": ""}).text_content("#verdict").startswith("Where note is (empty):")
    )


def test_a_badge_is_never_broken_across_lines(visit):
    page = visit(runs.checkpoints)
    page.locator("#grid .standing").evaluate_all("all => all.forEach(node => (node.style.width = '1px'))")
    assert page.locator("#grid .badge").first.evaluate("badge => badge.getClientRects().length") == 1


def test_the_focus_never_hides_under_a_bar(visit):
    page = visit(runs.sweep, {"viewport": {"width": 800, "height": 500}})
    page.locator("#size").fill("160")
    page.locator(".tile").last.focus()
    for _ in range(24):
        page.keyboard.press("Shift+Tab")
        assert is_seen(page, ".tile:focus")


def test_a_new_order_page_or_answer_opens_at_its_top(visit):
    page = visit(runs.long)
    for change in (lambda: page.select_option("#order", "highest"), lambda: page.click("#next")):
        page.locator(".tile").nth(60).scroll_into_view_if_needed()
        change()
        assert is_seen(page, ".tile")
    page = visit(runs.chats, row=3, sample=0)
    assert page.locator("#stage").evaluate("stage => (stage.scrollTop = 500, stage.scrollTop)") == 500
    page.keyboard.press("ArrowDown")
    assert page.locator("#stage").evaluate("stage => stage.scrollTop") == 0


def test_escape_leaves_the_reader_at_the_last_sample_seen(visit):
    page = visit(runs.long)
    page.locator(".tile").nth(98).click()
    for _ in range(25):
        page.keyboard.press("ArrowDown")
    page.keyboard.press("Escape")
    assert page.text_content("#count") == "101–200 of 450 prompts" and not page.is_visible("#viewer")
    assert page.get_attribute(".tile:focus", "id") == "tile-123-0-0" and is_seen(page, ".tile:focus")
    page = visit(runs.long, page=2, row=260, sample=0)  # As if the row had been there in an earlier report.
    page.keyboard.press("Escape")
    assert address(page) == "#page=3" and is_seen(page, "#tile-260-0-0:focus")


def test_search_takes_all_words_in_any_order_and_no_hidden_seed(visit):
    page = visit(runs.sweep)
    searches = {
        "STARS red": 1,
        "three discs": 4,
        '"stars red"': 0,
        '"red stars"': 1,
        "42": 0,
        "seed=4242": 1,
        "(": 0,
    }
    assert {words: found(page, words) for words in searches} == searches
    page.click("#clear")
    assert len(prompts(page)) == 8
