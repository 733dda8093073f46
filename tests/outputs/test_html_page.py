import re
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace

import made_up
import pandas as pd
import pytest

import timepatch
from timepatch import Timings
from timepatch._tables.schema import CALLS, LAYERS, conform

HOSTILE = "<script>x=1</script><img src=a>[red]&amp;$^$"
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@contextmanager
def opened(browser, path):
    """The page in real Chromium, and everything that it asked for or complained about."""
    with browser.new_page(offline=True) as page:
        page.set_default_timeout(300_000)
        heard = []
        page.on("request", lambda request: heard.append(request.url))
        page.on("console", lambda message: heard.append(message.text))
        page.goto(path.as_uri())
        yield page, heard


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (c / 12.92 if c < 0.04 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def style(page, selector, name):
    return page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")


def test_the_page_reads_folds_and_needs_no_network(browser, tmp_path):
    pytest.importorskip("matplotlib")
    layers = {"Net": 0.001, "Net.body": 0.001, "Net.body.conv": 0.004}
    run = Timings(made_up.job(workers=2, length=40, read=0.03, layers=layers, startup=0.5))
    path = run.to_html(tmp_path / "page.html")
    assert "://" not in path.read_text(encoding="utf-8")
    with opened(browser, path) as (page, heard):
        first, *others = run.report().findings
        opening = f"{page.inner_text('#verdict')} {page.inner_text('#details')}"
        assert opening == f"{run.report().to_dict()['verdict']} {first.code}"
        assert page.locator("#findings p").all_inner_texts() == [f.message for f in others] != []

        inner = page.locator(".tree .row", has_text="Net.body.conv")
        assert not inner.is_visible()
        page.locator("summary", has_text="Net.body").click()
        assert inner.inner_text().split()[1:5] == ["4.00", "ms", "8.00", "ms"]
        page.locator("summary", has_text="Net").first.click()
        assert not inner.is_visible()

        for kind in ("breakdown", "steps", "timeline"):
            assert page.locator(f"#{kind} svg").bounding_box()["height"] > 150
        assert "batch never used" in page.text_content("#timeline")

        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            paper = luminance(style(page, "body", "backgroundColor"))
            assert (paper > 0.5) == (scheme == "light")
            texts = {"#verdict": "color", ".faint": "color", "code": "color", "svg text": "fill"}
            for selector, name in texts.items():
                darker, lighter = sorted([paper, luminance(style(page, selector, name))])
                assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (scheme, selector)

        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert heard == [path.as_uri()]


def test_labels_stay_text_everywhere(browser, tmp_path):
    pytest.importorskip("matplotlib")
    recording = made_up.job(
        workers=1,
        loader=HOSTILE,
        transforms={HOSTILE: 0.05, '画\0 id="a_1" #010203': 0.01},
        layers={HOSTILE: 0.001},
        environment={"platform": HOSTILE, "not_measured": {HOSTILE: HOSTILE}},
    )
    with opened(browser, Timings(recording).to_html(tmp_path / "page.html")) as (page, heard):
        assert page.locator("script, img").count() == 0
        for part in (
            "#verdict",
            "#notes",
            ".tree >> nth=0",
            "#breakdown",
            "#environment",
        ):
            assert HOSTILE in page.text_content(part), part
        assert 'id="a_1" #010203' in page.text_content("#breakdown")
        assert len(heard) == 1


def test_the_source_and_the_picture_follow_the_verdict_and_the_notes_are_last(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "train.py").write_text("on_disk = 1\n" * 9)
    context = "    for x in data:\n        slow('SECRET')  # SECRET\n\n    a = b<script>c"
    line = {"file": str(tmp_path / "train.py"), "line": 2, "context": context, "self_time": 0.2}
    recording = made_up.with_lines(made_up.job(steps=3, other=0.2), line)
    run = timepatch.load(Timings(recording).save(tmp_path / "run.parquet"))
    page = run.to_html(tmp_path / "page.html").read_text(encoding="utf-8")
    marks = ['id="verdict"', ">1</span>for x in data:", '"guilty"', ">2</span>    slow("]
    marks += ["b&lt;script&gt;c", 'id="breakdown"', ">Each step<", 'id="environment"', 'id="notes"']
    assert sorted(marks, key=page.index) == marks
    assert "SECRET" not in page
    assert "on_disk" not in page


def test_no_table_hides_its_figures_in_a_window_of_1200_pixels(browser, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    layers = {"Net" + ".transformer_block" * depth: 0.001 for depth in range(38)}
    shape = "(" + ", ".join(["float32[16, 128, 768]"] * 6) + ")"
    kept = {"name": [*layers], "input_shape": shape, "output_shape": shape, "saved_bytes": 10**6}
    ranks = [made_up.job(rank=n, world_size=2, steps=3, layers=layers, workers=1) for n in (0, 1)]
    table = conform(pd.DataFrame(kept | {"rank": 0, "type": "Block" * 9}), LAYERS)
    run = Timings(replace(made_up.merged(*ranks), layers=table))
    with opened(browser, run.to_html(tmp_path / "page.html")) as (page, _):
        page.set_viewport_size({"width": 1200, "height": 800})
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert page.locator("#ranks, #kept").count() == 2
        hidden = page.locator(".scrolls").evaluate_all(
            "tables => tables.map(one => one.scrollWidth - one.clientWidth)"
        )
        assert not any(hidden)


def page_size(recording, folder):
    return Timings(recording).to_html(folder / "page.html").stat().st_size


def test_a_million_calls_stay_under_5_mb(tmp_path):
    recording = made_up.repeated(made_up.job(steps=250, batch_size=30, noise=0.1), 40)
    assert len(recording.calls) >= 1_000_000
    assert page_size(recording, tmp_path) < 5_000_000


def test_ranks_with_huge_steps_stay_under_5_mb(tmp_path):
    """More ranks than the timeline has room for, and more calls than it has pixels."""
    one = made_up.job(steps=6, batch_size=900, noise=0.5)

    def as_rank(rank):
        tables = {name: getattr(one, name).assign(rank=rank) for name in ("calls", "steps")}
        return replace(one, **tables, environment={**one.environment, "rank": rank})

    assert page_size(made_up.merged(*map(as_rank, range(8))), tmp_path) < 5_000_000


def test_many_long_names_stay_under_5_mb(tmp_path):
    recording = made_up.job(steps=1, layers={"Net": 0.001, "Net.a": 0.001}, backward=None)
    layer = recording.calls[recording.calls["name"] == "Net.a"]
    layers = layer.loc[layer.index.repeat(10_000)].reset_index(drop=True)
    layers = layers.assign(id=layers.index + 1000, name=[f"{n}{'<' * 300}" for n in layers.index])
    calls = conform(pd.concat([recording.calls, layers]), CALLS)
    assert page_size(replace(recording, calls=calls), tmp_path) < 5_000_000


def test_ranks_stand_side_by_side_and_a_missing_one_is_named(tmp_path):
    ranks = [
        made_up.job(rank=0, world_size=3, engine=0.04),
        made_up.job(rank=2, world_size=3, read=0.01),
    ]
    path = Timings(made_up.merged(*ranks)).to_html(tmp_path / "page.html")
    page = path.read_text(encoding="utf-8")
    assert re.findall(r"<tr[^>]*><td>(\d[^<]*)</td>", page) == ["0", "2 (slowest)"]
    assert "rank_straggler" in page
    assert re.search(r'id="notes">\s*<li>[^<]*missing', page)


def test_the_page_leaves_matplotlibs_state_alone_and_ignores_it(tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    run = Timings(made_up.job(steps=4))
    usual = run.to_html(tmp_path / "usual.html").read_bytes()
    with pyplot.style.context(["dark_background", {"text.usetex": True}]):
        assert run.to_html(tmp_path / "styled.html").read_bytes() == usual
        assert pyplot.rcParams["text.usetex"]
    assert pyplot.get_fignums() == []


def test_without_matplotlib_the_page_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run = Timings(made_up.job())
    page = run.to_html(tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Net.body" in page
    assert "pip install matplotlib" in page
    with pytest.raises(ImportError, match="pip install matplotlib"):
        run.plot()
