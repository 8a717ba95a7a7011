"""The report in headless Chromium, with real events and assertions on its pixels."""

import base64
import io
import shutil

import numpy as np
import PIL.Image
import pytest

from tissueshift.core.affine import make_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.mesh import Mesh
from tissueshift.core.record import Record
from tissueshift.core.transform import Transform
from tissueshift.core.viewer import Outline, ScalarMap, Viewer, ViewerFrame
from tissueshift.registration.figures import list_pair_figures
from tissueshift.report.assets import render_security_policy
from tissueshift.report.page import render_page
from tissueshift.report.rendering import render_figure
from tissueshift.report.results import build_summary

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed.")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH.")

AXIAL, CORONAL, SAGITTAL = range(3)
MARKUP = "</script><img src=x onerror=document.title='run'><!--"
# The voxels are anisotropic, and i runs to the right, so that the grid is left-handed.
GRID = Grid.from_centre(0, (81, 81, 41), (2, 2, 4)).apply_affine(np.diag([-1.0, 1, 1, 1]))
TUMOUR_CENTRES, TUMOUR_RADIUS_MM = {"0%": (40, -30, 20), MARKUP: (40, -30, 44)}, 14  # left, anterior and superior
MR_MARKER, MR_OFFSET = np.array([-40, 30, 20]), np.array([300, 0, -50])
FIELD_OF_VIEW_MM = 1.04 * 160
OCTAHEDRON = Mesh(
    np.vstack([np.eye(3), -np.eye(3)]) * 20 + (-40, -40, 20),
    np.array([(a, b, c) for a in (0, 3) for b in (1, 4) for c in (2, 5)]),
)


def create_ball(centre, radius_mm):
    return np.linalg.norm(to_numpy(GRID.points()) - centre, axis=-1) <= radius_mm


def create_figures():
    """Return a two-phase viewer, and static pictures. The MR lies far from the CT, and only it shows a marker."""
    transform = Transform(Transform.identity().field, make_affine(offset=MR_OFFSET))
    mr = Image(500 * create_ball(MR_MARKER, 20).astype(np.int16), GRID.apply_affine(transform.matrix))
    radii, frames = Image(4 + 10.0 * (to_numpy(GRID.points())[..., 0] > 0), GRID), {}
    for name, centre in TUMOUR_CENTRES.items():
        tumour = create_ball(centre, TUMOUR_RADIUS_MM)
        array = np.where(tumour, 300, -150)
        array[:, :2] = -1000
        outlines = [Outline("Mesh", (0, 0, 1), OCTAHEDRON), Outline(MARKUP, (1, 0, 0), crop_mask(tumour, GRID), True)]
        frames[name] = ViewerFrame(Image(array, GRID), transform, outlines, [ScalarMap("95% radius", radii, 14)])
    viewer = Viewer(grid=GRID, frames=frames, initial_frame="0%", moving=mr, names=("CT", "MR"))
    figures = list_pair_figures(frames["0%"].fixed, None)
    return {caption: viewer if isinstance(figure, Viewer) else figure for caption, figure in figures.items()}


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    path, summary = tmp_path_factory.mktemp("report") / "report.html", build_summary(Record("contour", "cpu"), 0)
    figures = {caption: render_figure(figure) for caption, figure in create_figures().items()}
    path.write_text(render_page(summary | {"notes": [MARKUP]}, figures), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page(browser, report_path):
    """The open report. It must cause no error, and request nothing but itself."""
    page, problems = browser.new_page(viewport={"width": 860, "height": 1200}), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(("data:", "file:", "blob:")) or problems.append(request))
    page.goto(report_path.as_uri())
    yield page
    assert page.title() == "TissueShift: ContourMap" and not problems
    page.close()


def get_canvas(page, view):
    page.wait_for_selector(".viewer[aria-busy=false]")
    return page.locator("canvas").nth(view)


def capture_pixels(page, view, is_screenshot=False):
    """Return the colours (rows, columns, 3) of a view. Reading its canvas is much quicker than a screenshot."""
    canvas = get_canvas(page, view)
    content = (
        canvas.screenshot()
        if is_screenshot
        else base64.b64decode(canvas.evaluate("canvas => canvas.toDataURL()").split(",")[1])
    )
    return np.asarray(PIL.Image.open(io.BytesIO(content)).convert("RGB")).astype(int)


def read_cursor(page):
    get_canvas(page, AXIAL)
    return page.locator(".readout").text_content()


def measure_outline(pixels, channel=0):
    """Return the centre and the size of the red or blue outline, as fractions of the view, rightwards and downwards."""
    is_outline = 2 * pixels[..., channel] - pixels.sum(-1) > 130
    positions = (np.argwhere(is_outline)[:, ::-1] + 0.5) / len(pixels)
    return (positions.min(0) + positions.max(0)) / 2, np.ptp(positions, axis=0)


def get_colour(pixels, right_mm, down_mm):
    column, row = (len(pixels) * (0.5 + np.array([right_mm, down_mm]) / FIELD_OF_VIEW_MM)).astype(int)
    return pixels[row, column]


def test_the_views_are_radiological_and_to_scale(page):
    assert read_cursor(page).startswith("Cursor: L 40.0, A 30.0, S 20.0 mm")
    page.get_by_label("Blend", exact=True).fill("0")
    for view, offset_mm in ((AXIAL, (40, -30)), (CORONAL, (40, -20)), (SAGITTAL, (-30, -20))):
        pixels = capture_pixels(page, view, is_screenshot=True)
        centre, size = measure_outline(pixels)
        assert (centre - 0.5) * FIELD_OF_VIEW_MM == pytest.approx(offset_mm, abs=1.5)
        assert size * FIELD_OF_VIEW_MM == pytest.approx([2 * TUMOUR_RADIUS_MM + 1.5] * 2, abs=2.5)
        assert get_colour(pixels, offset_mm[0] + 7, offset_mm[1] + 7).min() > 220
        assert get_colour(pixels, -offset_mm[0], offset_mm[1] + 45).max() < 70
    centre, size = measure_outline(capture_pixels(page, AXIAL), channel=2)
    assert np.r_[centre - 0.5, size] * FIELD_OF_VIEW_MM == pytest.approx([-40, -40, 40, 40], abs=2)


def test_the_wheel_and_the_keys_scroll_through_slices_and_phases(page):
    get_canvas(page, AXIAL).hover()
    for _ in range(6):
        page.mouse.wheel(0, -100)
    playwright.expect(page.locator(".readout")).to_contain_text("S 44.0 mm")
    assert get_colour(capture_pixels(page, AXIAL), 47, -23).max() < 50
    get_canvas(page, AXIAL).press("ArrowRight")
    assert get_colour(capture_pixels(page, AXIAL), 47, -23).min() > 100
    assert measure_outline(capture_pixels(page, CORONAL))[0][1] == pytest.approx(0.5 - 44 / FIELD_OF_VIEW_MM, abs=0.01)
    assert page.locator("[name=phase-name]").text_content() == MARKUP
    get_canvas(page, SAGITTAL).press("ArrowDown")
    assert "L 38.0" in read_cursor(page)
    page.get_by_role("button", name="Play").click()
    page.wait_for_selector("[name=phase-name]:text-is('0%')")


def test_the_mr_is_blended_at_its_registered_position_and_the_window_changes(page):
    colours = []
    for blend in ("0", "50", "100"):
        page.get_by_label("Blend", exact=True).fill(blend)
        colours.append(get_colour(capture_pixels(page, AXIAL), *MR_MARKER[:2])[0])
    assert colours == pytest.approx([46, 150, 255], abs=10)
    page.select_option("[name=mode]", "fusion")
    assert get_colour(capture_pixels(page, AXIAL), *MR_MARKER[:2]) == pytest.approx([255, 46, 255], abs=10)
    page.select_option("[name=preset]", "Lung")
    assert get_colour(capture_pixels(page, AXIAL), *MR_MARKER[:2])[1] == pytest.approx(204, abs=10)
    assert page.get_by_label("Level", exact=True).input_value() == "-600"
    get_canvas(page, AXIAL).hover()
    page.mouse.down(button="right")
    page.mouse.move(600, 600)
    page.mouse.up(button="right")
    get_canvas(page, AXIAL)
    assert float(page.get_by_label("Width").input_value()) > 2000


def test_zooming_centres_the_target_and_the_map_gives_its_radius(page):
    page.select_option("[name=target]", label=MARKUP)
    centre, size = measure_outline(capture_pixels(page, CORONAL))
    assert centre == pytest.approx([0.5, 0.5], abs=0.01) and size.min() > 0.3
    page.select_option("[name=target]", label="Everything")
    page.select_option("[name=map]", "95% radius")
    pixels = capture_pixels(page, AXIAL)
    assert np.argmax(get_colour(pixels, 30, 60)) == 0 and np.argmax(get_colour(pixels, -20, 60)) == 2
    assert read_cursor(page).endswith("95% radius: 14.0 mm")
    get_canvas(page, AXIAL).click(position={"x": len(pixels) // 4, "y": len(pixels) // 2})
    assert read_cursor(page).startswith("Cursor: R 42.0") and read_cursor(page).endswith("95% radius: 4.0 mm")
    page.select_option("[name=map]", "")
    page.get_by_label(MARKUP, exact=True).uncheck()
    pixels = capture_pixels(page, AXIAL)
    assert (2 * pixels[..., 0] - pixels.sum(-1)).max() < 60
    get_canvas(page, AXIAL).press("Enter")
    assert get_canvas(page, AXIAL).bounding_box()["width"] > 2 * len(pixels)


def test_the_sign_off_survives_saving_and_printing(page, tmp_path):
    comment = f"{MARKUP} {'A long comment. ' * 40}end"
    page.get_by_label("4: Not acceptable").check()
    page.get_by_label("1: Aligned locally").check()
    page.get_by_label("Comments").fill(comment)
    with page.expect_download() as download:
        page.get_by_role("button", name="Save a copy").click()
    download.value.save_as(tmp_path / "signed.html")
    page.goto((tmp_path / "signed.html").as_uri())
    assert "L 40.0" in read_cursor(page) and page.locator(".outlines label").count() == 2
    page.emulate_media(media="print")
    field = page.get_by_label("Comments")
    assert field.text_content() == comment and field.evaluate("field => field.scrollHeight <= field.clientHeight")
    assert page.locator(".sign-off input:checked").get_attribute("value") == "1"
    assert page.locator("img").first.is_visible() and not page.locator(".viewer").is_visible()


def test_without_javascript_the_pictures_and_the_form_remain(browser, report_path):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(report_path.as_uri())
        assert page.locator("img").first.is_visible() and page.get_by_text("needs JavaScript").is_visible()
        assert page.get_by_label("Comments").is_visible() and not page.locator("canvas").first.is_visible()


def test_the_policy_of_a_panel_runs_the_viewer_and_no_other_script(browser, report_path, tmp_path):
    text = report_path.read_text(encoding="utf-8").replace(render_security_policy(), "")
    text = f"<!doctype html><meta charset=utf-8>{render_security_policy()}{text}<script>document.title='run'</script>"
    (tmp_path / "scene.html").write_text(text, encoding="utf-8")
    with browser.new_page() as page:
        page.goto((tmp_path / "scene.html").as_uri())
        assert "L 40.0" in read_cursor(page) and page.title() == "TissueShift: ContourMap"
