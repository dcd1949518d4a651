"""The page in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.sdk.viewer.runs import MARKUP, chromium, find_chromium, open_run, plain_group, viewer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_chromium(), reason="chromium is not on PATH"),
]
TEAM = "#view=rollouts&at=3&group=team"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails its test on any script error, blocked resource, or request that leaves loopback."""
    page, errors, requests = browser.new_page(viewport={"width": 1366, "height": 768}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda entry: errors.append(entry.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert page.evaluate("window.ran") is None
    page.close()
    assert [error for error in errors if "Failed to load resource" not in str(error)] == []
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_text(title, exact=True))


def test_curves_lead_to_the_rollouts_of_a_step(page, url):
    page.goto(url)
    expect(chart(page, "Reward").locator(".legend")).to_have_text("mean 0.375")
    expect(chart(page, "KL").locator(".legend")).to_have_text("critic/actor/kl 0.25")
    expect(chart(page, f"log/{MARKUP}")).to_be_visible()
    expect(page.locator(".warning")).to_contain_text("Not finite: actor/kl at step 1")
    chart(page, "Reward").locator("svg").hover()
    expect(chart(page, "Reward").locator(".legend")).to_have_text("mean 0.25")
    chart(page, "Reward").locator("svg").click()
    expect(page.locator(".message.user p")).to_have_text("Question 20?")
    page.go_back()
    chart(page, "Evaluation").locator("svg").click()
    expect(page.locator(".message.user p")).to_have_text("Question 900?")
    expect(page.locator(".why")).to_contain_text("An evaluation is not trained on.")
    expect(page.locator(".bar")).to_contain_text("none trained")


def test_what_a_model_wrote_stays_text(page, url):
    page.goto(url + TEAM)
    expect(page.locator(".message.assistant > p")).to_have_text(MARKUP)
    expect(page.locator(".message.assistant details p")).to_have_text("Let me think.")
    expect(page.locator(".call")).to_contain_text(MARKUP)
    expect(page.locator(".message.tool")).to_contain_text("surrogate")
    expect(page.locator(".siblings a").last).to_contain_text(MARKUP)
    page.get_by_text("Tokens", exact=True).click()
    expect(page.locator(".tokens")).to_have_text(f"Add 2 and é.{MARKUP}")
    page.locator(".heading").get_by_text("failed").click()
    expect(page.locator(".error pre")).to_contain_text(f"KeyError: {MARKUP}")
    assert page.locator("main script, main img").count() == 0


def test_an_advantage_is_explained_and_its_tokens_are_coloured(page, url):
    page.goto(url + TEAM)
    formulas = ["(1 − 0.25) / 0.612 = +1.22", f"{len(MARKUP)} × 0.002 = {len(MARKUP) / 500}"]
    expect(page.locator(".why code")).to_have_text(formulas)
    expect(page.locator(".why td:nth-child(3)")).to_have_text(["1/4", "1/4", "1/2"])
    page.locator(".why table").get_by_text("rollout 2").click()
    expect(page.locator(".why h3 b")).to_have_text("−0.408")
    page.get_by_text("Tokens", exact=True).click()
    tokens = page.locator(".tokens .trained")
    expect(tokens).to_have_count(len('Say "né"'.encode()))
    for place, readout in enumerate(["logprob −0.693 (50%)", "logprob unknown"]):
        tokens.nth(place).hover()
        expect(page.locator(".readout")).to_contain_text(readout)
    colours = tokens.evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)")
    assert len(set(colours[:3])) == 3


def test_filters_and_pages_live_in_a_link(page, url):
    page.goto(url + "#view=rollouts")
    expect(page.locator(".group")).to_have_count(25)
    page.get_by_text("More groups").click()
    expect(page.locator(".group")).to_have_count(41)
    page.get_by_label("role").select_option("solver")
    expect(page.locator(".group")).to_have_count(25)
    page.get_by_label("Search").fill("answer 7.1")
    page.keyboard.press("Enter")
    expect(page.locator(".message.assistant p")).to_have_text("Answer 7.1")
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator(".message.assistant p")).to_have_text("Answer 7.1")
    expect(page.locator(".group")).to_have_count(1)
    expect(page.get_by_label("role")).to_have_value("solver")
    page.goto(url + "#view=rollouts&at=3&group=gone")
    expect(page.get_by_role("alert")).to_have_text("There is no group 'gone' in step 3.")
    page.get_by_text("Config").click()
    expect(page.locator("#config tr.set", has_text="model")).to_have_text('model"tiny"')


def test_the_page_follows_a_run_from_before_its_first_step(page, tmp_path):
    with open_run(tmp_path) as run, viewer(tmp_path) as url:
        page.goto(url)
        expect(page.get_by_text("No metrics yet")).to_be_visible()
        run.write_metrics({"step": 1, "reward/mean": 0.5})
        expect(page.locator(".tile b")).to_have_text("0.5")
        page.get_by_text("Rollouts", exact=True).click()
        expect(page.get_by_text("No rollouts yet")).to_be_visible()
        run.write_rollouts(1, plain_group(1, 0))
        expect(page.locator(".message.user p")).to_have_text("Question 0?")
        page.get_by_label("Search").fill("half typ")
        run.write_rollouts(2, plain_group(2, 1))
        expect(page.get_by_text("Show step 2")).to_be_visible()
        expect(page.get_by_label("Search")).to_have_value("half typ")
        page.get_by_label("Search").fill("")
        page.get_by_text("Show step 2").click()
        expect(page.locator(".group")).to_have_count(2)
    expect(page.get_by_role("status")).to_contain_text("does not answer")
