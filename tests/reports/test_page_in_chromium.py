import pytest
from chromium import start_chromium, use_theme
from sample_runs import AWKWARD, both, case, crowded_run, day_one_run, declined, harmful_run, item, option, run_of

from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.write import write_report
from pytest_ckptguard.support.results import Finding, Run
from pytest_ckptguard.support.text import printable

Keys = pytest.importorskip("selenium.webdriver").Keys

# The lowest WCAG contrast ratio of any visible text against what lies behind it.
LOWEST_CONTRAST = """
const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((value) => value / 255)
  .map((value) => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
  .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
const behind = (node) => {
  const colour = getComputedStyle(node).backgroundColor;
  return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
};
return Math.min(...[...document.body.querySelectorAll("*")]
  .filter((node) => node.offsetParent && !node.childElementCount && node.textContent)
  .map((node) => luminance(getComputedStyle(node).color) / luminance(behind(node)))
  .map((ratio) => Math.max(ratio, 1 / ratio)));
"""
# What lies past the window's edge with no frame to scroll, or is clipped by its own box.
CUT_OFF = """
return [...document.body.querySelectorAll("*")].filter((node) => node.checkVisibility() && (
  (!node.parentElement.closest("#map-frame, #options-frame") && node.getBoundingClientRect().right > innerWidth)
  || (!node.matches("#map-frame, #options-frame, .grid *, input") && node.scrollWidth > node.clientWidth + 1)
)).map((node) => node.outerHTML.slice(0, 80));
"""
# The controls that neither the Tab key nor, in a grid, the arrow keys lead to.
UNREACHABLE = """
const needsFocus = (node) => node.matches("button, summary, input, select")
  || (getComputedStyle(node).overflow === "auto" && node.scrollHeight > node.clientHeight
    && !node.querySelector("button"));
return [...document.body.querySelectorAll("*")].filter((node) => node.checkVisibility() && needsFocus(node)
  && node.tabIndex < 0 && !node.closest(".grid")?.querySelector("tr:not([hidden]) [tabindex='0']")
).map((node) => node.outerHTML.slice(0, 80));
"""


def two_family_run():
    """Each family has something of its own in every part of the page."""
    cases, guard = [], []
    for family in ("bert", "llama"):
        file = f"zoo/{family}.py"
        cases += [case("assert", family=family, site=f"{file}:4"), case("accepted", "optimized", family)]
        cases += both("accepted", family=family, target="layers.1.up", subject="layers.*.up", where=f"{file}:9")
        cases += [declined(f"{family}-form", family), option("loaded", "control", family)]
        guard.append(Finding(file, 4, "assert", "load"))
    cases += [
        option("changed", "sliding_window:5", difference="`sliding_window` is ignored"),
        option("declined", "hidden_act:gelu", error="ValueError"),
        option("loaded-unchecked", "hidden_act:gelu", "bert"),
    ]
    guard.append(Finding("zoo/common.py", 1, "assert", "read"))
    return run_of(cases, guard=guard, unchecked=["llama: `x` was not tried"])


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        self.path = path

    def open(self, run):
        write_report(run, self.path)
        self.visit(self.path.as_uri())

    def visit(self, address):
        self.browser.get("about:blank")
        self.browser.get(address)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.browser.execute_script(script, selector)

    def cell(self, family, group):
        return self.find(f"[data-family='{family}'] [data-group='{group}']")

    def press(self, *keys):
        for key in keys:
            self.browser.switch_to.active_element.send_keys(key)

    def is_on_screen(self, element):
        script = "const box = arguments[0].getBoundingClientRect(); return box.top >= 0 && box.bottom <= innerHeight"
        return self.browser.execute_script(script, element)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    @property
    def text(self):
        return self.browser.execute_script("return document.querySelector('main').innerText")

    @property
    def causes(self):
        return [" ".join(text.split()) for text in self.texts("#causes > li:not([hidden]) summary")]

    @property
    def listed(self):
        return self.texts("#cases summary code")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path / "report.html")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_a_click_opens_the_cases_and_their_commands(page):
    run = day_one_run()
    page.open(run)
    assert "differs" in page.cell("llama", "tensor-shape").get_attribute("class")
    assert "differs" not in page.cell("bert", "tensor-shape").get_attribute("class")
    page.cell("llama", "tensor-shape").click()
    assert page.listed == ["tensor-shape/grow-first:embed.weight"]
    assert "python: assert at zoo/llama.py:41\nAssertionError: bad embedding" in page.find("#panel").text
    assert page.texts("#cases .command") == [rerun(result, run) for result in run.cases[:2]]
    page.find("#cases .copy").click()
    assert page.browser.execute_script("return getSelection().toString()").strip() == rerun(run.cases[0], run)


def test_the_filter_narrows_the_list_and_the_map(page):
    page.open(day_one_run())
    page.find("#filter").send_keys("BERT norm")
    assert page.listed == ["bert tensor-missing/grow-first:norm.weight"]
    assert page.texts("#map tbody tr:not([hidden]) th") == ["bert"]
    page.find("#reset").click()
    assert len(page.listed) == 4
    page.find("option[value=differs]").click()
    assert page.listed == ["llama tensor-shape/grow-first:embed.weight"]


def test_the_page_opens_with_the_causes_and_one_family_can_have_its_own(page):
    page.open(day_one_run())
    assert page.texts("h2")[0] == "3 gaps, from 2 causes"
    assert page.causes == [
        "Accepted a check is an assert, which python -O removes 1 case in llama",
        "Accepted a missing tensor goes unnoticed 2 cases in 2 families",
    ]
    page.find("#ranking [data-family=bert]").click()
    assert page.texts("h2")[0] == "bert: 1 gap, from 1 cause"
    assert page.causes == ["Accepted a missing tensor goes unnoticed 1 case"]


def test_the_keyboard_opens_a_cause_and_then_the_cases_of_one_place(page):
    run = run_of([*both("accepted", where="a.py:7"), *both("accepted", family="t5", where="a.py:71")])
    page.open(run)
    page.find("header [data-goto]").send_keys(Keys.TAB)
    page.press(Keys.ENTER)
    assert page.texts(".facts .command") == [rerun(run.cases[0], run)]
    assert page.texts(".places code") == ["a.py:7", "a.py:71"]
    page.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    assert page.listed == ["llama tensor-shape/grow-first:embed.weight"]
    assert page.browser.switch_to.active_element == page.find("#panel")


def test_the_address_holds_the_view_and_back_undoes_a_step(page):
    page.open(day_one_run())
    page.find("#family option[value=llama]").click()
    page.find("#filter").send_keys("embed 38")
    page.find("[data-cause=assert] summary").click()
    address, view = page.browser.current_url, page.text
    page.browser.back()
    assert page.texts("#causes details[open]") == []
    page.visit(address)
    assert page.text == view
    assert page.find("#filter").get_property("value") == "embed 38"
    assert page.texts("#causes details[open] .places code") == ["zoo/llama.py:41"]


def test_an_address_from_another_run_claims_nothing(page):
    page.open(day_one_run())
    page.visit(page.path.as_uri() + "#family=gone&cause=gone&show=gone&filter=%E0%A4")
    assert page.find("#family-notes").text == "Not checked: this run has no such family"
    assert page.causes == []


def test_a_lead_sees_the_worst_families_and_the_unchecked_ones(page):
    page.open(run_of(day_one_run().cases, [item("t5", outcome="skipped", reason="needs a GPU")]))
    assert page.texts("#ranking tbody th") == ["llama", "bert"]
    assert page.texts("#unchecked p") == ["needs a GPU: t5"]
    page.find("#family option[value=t5]").click()
    assert page.texts("h2")[0] == "t5: no case"
    assert page.find("#family-notes").text == "Not checked: needs a GPU"


def test_known_gaps_follow_the_new_ones(page):
    page.open(run_of([*day_one_run(known=True).cases, *both("hung", target="b")]))
    assert page.causes[:2] == [
        "Crash the loader does not finish 1 case in llama",
        "Accepted a check is an assert, which python -O removes 0 new, 1 known in llama",
    ]


def test_a_page_takes_few_bytes_for_a_case_and_draws_few_of_them(page):
    run = crowded_run(families=6, targets=90)._replace(guard=[], problems=[], coverage_ran=False)
    run = run._replace(items=[each for each in run.items if each.checked])
    page.open(run)
    page.find("#causes summary").click()
    assert page.path.stat().st_size < 100 * len(run.cases)
    assert page.browser.execute_script("return document.querySelectorAll('*').length") < len(run.cases)


def test_a_narrow_window_cuts_nothing_off_and_the_keyboard_reaches_everything(page):
    crowded = crowded_run(families=2, name="long" * 30)
    page.open(crowded._replace(cases=[*crowded.cases, *two_family_run().cases]))
    page.find("#causes summary").click()
    for width in (320, 700, 1000):
        page.resize(width, 700)
        assert page.browser.execute_script(CUT_OFF) == []
        assert page.browser.execute_script(UNREACHABLE) == []
        assert "the loader took it without an error" in page.find("#totals").text


def test_one_choice_of_family_applies_to_the_whole_page(page):
    page.open(two_family_run())
    whole = page.text
    assert "FAMILY" not in whole
    assert "`" not in whole
    page.find("#family option[value=bert]").click()
    assert "llama" not in page.text
    for own in ("1 case at zoo/bert.py:4", "zoo/common.py:1", "references/bert/", "KeyError: bert has no bert-form"):
        assert own in page.text
    assert "the weights are bert-form (published by Acme)" in page.text
    page.find("#all-families").click()
    assert page.text == whole


def test_causes_go_by_harm_also_within_one_family(page):
    poor = [case("wrong-error", family="t5", target=name, error="IndexError") for name in "ab"]
    page.open(run_of([*harmful_run().cases, *poor, case("hung", family="t5")]))
    assert page.texts("#harms li")[0].startswith("Wrong model: 1 valid checkpoint")
    assert page.texts("#causes .harm")[:6] == ["Wrong model"] * 2 + ["Accepted"] * 3 + ["Crash"]
    page.find("#causes summary").click()
    assert "result['eps'] is 1e-05, not 1e-06" in page.find(".facts").text
    page.find("#family option[value=t5]").click()
    assert page.texts("#causes > li:not([hidden]) .harm") == ["Crash", "Poor error"]


def test_choices_that_leave_no_case_are_named_and_can_be_cleared(page):
    page.open(day_one_run())
    page.find("[data-cause=tensor-missing] summary").click()
    page.find("#show").send_keys("rejected")
    assert page.texts("#choices p") == [
        'The open cause "a missing tensor goes unnoticed" hides 1 case. Clear it',
        'The choice "Show rejected" hides 2 cases. Clear it',
    ]
    page.find("#choices button").send_keys(Keys.ENTER)
    assert page.listed == ["bert tensor-shape/grow-first:embed.weight"]
    assert page.browser.switch_to.active_element == page.find("#panel")
    page.visit(page.path.as_uri() + "#filter=nowhere&place=nowhere")
    assert page.texts("#no-cause p") == ['The filter "nowhere" hides 3 cases. Clear it']
    page.find("#choices button").click()
    assert len(page.listed) == 4


def test_the_filter_finds_roles_and_the_titles_of_causes(page):
    page.open(two_family_run())
    for words in ("layers.*.up", "shapes are not compared"):
        page.browser.execute_script("location.hash = arguments[0]", f"filter={words}")
        assert page.listed == [f"{family} tensor-shape/grow-first:layers.1.up" for family in ("bert", "llama")]


def test_a_link_to_cases_scrolls_to_them(page):
    page.resize(500, 500)
    page.open(two_family_run())
    page.find("#causes summary").click()
    page.find(".facts dd > .link").click()
    assert page.is_on_screen(page.find("#cases summary"))
    page.visit(page.path.as_uri() + "#place=zoo/bert.py:9")
    assert page.is_on_screen(page.find("#cases summary"))


def test_the_table_of_options_shows_what_each_family_supports_and_leads_to_the_case(page):
    page.open(two_family_run())
    assert page.texts("#options thead th") == ["family", "control", "hidden_act:gelu", "sliding_window:5"]
    assert page.texts("#options td") == ["ok", "no", "wrong", "ok", "?", "\N{EN DASH}"]
    assert page.texts("#options tbody .quiet") == ["1 supported, 1 wrong, 1 declined", "1 supported, 1 not checked"]
    page.find("#options button").send_keys(Keys.ARROW_DOWN)
    page.press(Keys.ARROW_RIGHT, Keys.ARROW_RIGHT, Keys.ARROW_UP, Keys.ARROW_RIGHT, Keys.ENTER)
    assert page.listed == ["options/sliding_window:5"]
    assert "sliding_window is ignored" in page.find("#cases").text
    page.find("#options button").send_keys(Keys.ESCAPE)
    assert len(page.texts("#options tbody tr:not([hidden])")) == 2


def test_an_arrow_key_brings_its_cell_wholly_into_a_narrow_window(page):
    page.open(run_of([option("loaded", f"field_number_{number}:1") for number in range(12)]))
    page.resize(360, 700)
    page.find("#options button").send_keys(Keys.ARROW_RIGHT)
    for _ in range(10):
        page.press(Keys.ARROW_RIGHT)
        cell = page.browser.execute_script("return document.activeElement.getBoundingClientRect().right")
        frame = page.browser.execute_script(
            "return arguments[0].getBoundingClientRect().right", page.find("#options-frame")
        )
        assert cell <= frame + 1


def test_the_keyboard_reaches_a_cell_and_then_its_cases(page):
    page.open(day_one_run())
    page.find("#show").send_keys(Keys.TAB)
    page.press(Keys.ARROW_LEFT, Keys.ARROW_UP, Keys.ARROW_RIGHT, Keys.ARROW_DOWN, Keys.ENTER)
    assert page.find("#panel-title").text == "bert, tensor-missing: 1 case"
    page.press(Keys.TAB)
    assert page.browser.switch_to.active_element == page.find("#panel")


def test_a_cell_that_was_not_judged_gives_the_reason(page):
    page.open(run_of([], [item(outcome="failed", reason="the control did not load", checked=False)]))
    page.cell("llama", "tensor-shape").click()
    assert page.find("#notes").text == "python, failed: the control did not load"


def test_a_long_list_is_drawn_in_batches(page):
    page.open(crowded_run(families=2))
    assert len(page.listed) == 100
    page.find("#more").click()
    assert len(set(page.listed)) == 168
    assert not page.find("#more").is_displayed()


def test_names_and_messages_stay_text(page):
    name = f"\"'><img src=x>{AWKWARD}{{{{ 1 }}}}"
    cases = both("accepted", family=name, group=name, target=name, message=name, site=name, kept=name)
    page.open(run_of(cases, [item(name, name, outcome="skipped", reason=name)], problems=[name]))
    page.find("#map button").click()
    assert page.texts("#map tbody th") == [printable(name)]
    assert page.texts("#cases .outcome p:not(.quiet) code") == [printable(name)] * 3
    page.find("#causes summary").send_keys(Keys.ENTER)
    assert page.texts(".places code") == [printable(name)]
    assert page.texts("img") == []
    assert len(page.texts("script")) == 2


def test_a_run_with_no_cases_still_has_a_page(page):
    page.open(Run(guard=day_one_run().guard, guard_ran=True))
    assert "zoo/llama.py:41" in page.find("body").text


def test_both_themes_are_readable(page):
    heat = [
        case("accepted" if n < gaps else "rejected", family=f"f{gaps}", target=str(n))
        for gaps in range(5)
        for n in range(4)
    ]
    page.open(run_of([*heat, *day_one_run(known=True).cases, *harmful_run().cases, *two_family_run().cases]))
    backgrounds = set()
    for theme in ("dark", "light"):
        use_theme(page.browser, theme)
        assert page.browser.execute_script(LOWEST_CONTRAST) >= 4.5
        backgrounds.add(page.find("body").value_of_css_property("background-color"))
    assert len(backgrounds) == 2
