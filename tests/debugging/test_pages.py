"""The HTML pages, in Chromium."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from runtime_shim.debugging import CallTime, Profile
from runtime_shim.debugging.calls import Call, CallTable
from tests.debugging.faults import HOSTILE
from tests.export.checks import Model
from vkpte.debugging import compare
from vkpte.reports import Page, Section, write_page
from vkpte.reports.steps import list_steps
from vulkan_backend import export

pytestmark = pytest.mark.usefixtures("folder")

COMMANDS = {
    "compare model.pt2 bad.pte -i in.npz": ["error", "time", "memory"],
    "profile bad.pte -i in.npz": ["time", "memory"],
    "inspect bad.pte": ["memory"],
}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        flags += ["--disable-component-update", "--disable-sync", "--no-first-run"]
        opened = driver.chromium.launch(executable_path=program, args=flags)
        yield opened
        opened.close()


@pytest.fixture
def show(browser):
    """Opens a file. Nothing may be fetched, logged or thrown, and no dialog may open."""
    page, events = browser.new_page(viewport={"width": 1400, "height": 900}), []
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda what: events.append(what))
    page.on("request", lambda sent: sent.is_navigation_request() or events.append(sent.url))

    def open_(path):
        page.goto(Path(path).resolve().as_uri())
        return page

    yield open_
    page.close()
    assert not events


def column(page, number):
    return page.locator(f".operators tbody tr:visible td:nth-child({number})").all_inner_texts()


@pytest.mark.parametrize("command", COMMANDS)
def test_names_are_escaped(vkpte, command):
    vkpte(*command.split(), "--html", "page.html")
    text = Path("page.html").read_text()
    assert "&lt;script&gt;" in text
    assert (text.count("<script"), text.count("</script"), text.count("<img")) == (1, 1, 0)


@pytest.mark.parametrize(("command", "charts"), COMMANDS.items())
def test_a_module_named_script_shows_as_text(vkpte, show, command, charts):
    vkpte(*command.split(), "--html", "page.html")
    page = show("page.html")
    assert column(page, 2) == ["first", "act", HOSTILE, "again", "last", "<script>"]
    assert page.locator(".graph li").last.inner_text() == "_softmax <script>"
    for name, figure in zip(charts, page.locator("figure").all(), strict=True):
        assert name in figure.get_attribute("class")
        assert figure.locator("path").nth(1).bounding_box()["height"] > 10
    plot = page.locator("figure svg").first
    plot.hover(position={"x": plot.bounding_box()["width"] * 2.5 / 6, "y": 20})
    assert page.locator("figcaption").first.inner_text() == f"2: linear {HOSTILE}"
    if "error" in charts:
        assert HOSTILE in page.locator(".alert").inner_text()
        assert HOSTILE in page.locator("tr.wrong.chosen").inner_text()
        page.get_by_role("button", name="MSE").first.click()
        assert column(page, 2)[0] == HOSTILE


def test_two_thousand_operators_sort_filter_and_select(show):
    count = 2000
    calls = [
        Call(
            0,
            n,
            "aten.add.Tensor",
            f"blocks.{n // 20}.part",
            reads=[n, n // 20 * 20],
            writes=[n + 1],
        )
        for n in range(count)
    ]
    # As text, 9 ms would sort above 10 ms.
    times = [
        CallTime((n * 7 % count + 1) / 1000, 1, 1, 0, n, "aten.add.Tensor") for n in range(count)
    ]
    profile = Profile("forward", "a device", "gpu", 1, calls=times)
    write_page("big.html", Page("big", [Section(CallTable("forward", "", calls), profile=profile)]))
    page = show("big.html")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator(".graph svg").bounding_box()["width"] < 60

    plot = page.locator(".time svg")
    plot.click(position={"x": plot.bounding_box()["width"] * 0.755, "y": 20})
    node, frame = page.locator("li.chosen"), page.locator(".graph .scroll").bounding_box()
    assert node.inner_text() == "add.Tensor blocks.75.part"
    assert frame["y"] < node.bounding_box()["y"] < frame["y"] + frame["height"]

    rising = [f"{n}.000" for n in range(1, count + 1)]
    for expected in rising[::-1], rising:
        page.locator(".operators").get_by_role("button", name="ms").click()
        assert column(page, 4) == expected
    page.locator(".operators input").fill("blocks.42.")
    assert column(page, 2) == ["blocks.42.part"] * 20


def test_state_and_cpu_operators_have_their_places_in_the_graph(vkpte):
    def body(m, x):
        return m.act(m.total.add_(x).exp().lgamma())

    program = torch.export.export(
        Model(body, total=torch.zeros(4), act=nn.Tanh()), (torch.ones(4),)
    )
    export(program, None, "m.pte")
    result = compare(program, "m.pte", torch.ones(4))
    steps = list_steps(result.table, result)
    assert [step.operator.split(".")[1] for step in steps] == ["add", "exp", "lgamma", "tanh"]
    assert [(step.sources, step.on_cpu) for step in steps[2:]] == [([1], True), ([2], False)]
    assert all(step.errors.own for step in steps)
    assert vkpte("profile", "m.pte", "--html", "page.html").status == 0
