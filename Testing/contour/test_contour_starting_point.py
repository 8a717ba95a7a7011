"""ContourMap from what a clinic has: a REG, contours on a CT, chosen structures, and corrections on any phase."""

from dataclasses import replace

import numpy as np
import pytest

from coarse_abdomen import downsample_image
from tissueshift.contour.job import map_contours, run_contour_job
from tissueshift.contour.matching import match_structures
from tissueshift.contour.parameters import ContourParameters
from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.transform import Transform
from tissueshift.io.dicom.instances import create_uid
from tissueshift.io.inputs import read_parameters
from tissueshift.simulation.contour.sample import TO_MR
from tissueshift.simulation.dicom_study import SimulatedStudy, Structure

TUMOUR_INDEX = 4
CORRECTION_MM = np.array([7.5, 0.0, 0.0])  # three voxels of the sample's CT


@pytest.fixture(scope="module")
def mr(abdomen):
    return downsample_image(abdomen.mr)


@pytest.fixture(scope="module")
def phases(abdomen):
    return {name: downsample_image(ct) for name, ct in abdomen.phases.items()}


@pytest.fixture(scope="module")
def root(mr, phases, tmp_path_factory):
    """A directory with `export`, which has an MR, a diagnostic CT, a 4D-CT and a REG, and an RTSTRUCT for each scan."""
    directory, study, frame_uid = tmp_path_factory.mktemp("clinic"), SimulatedStudy("Test"), create_uid()
    export = directory / "export"
    scans = {"MR": mr, "diagnostic": Image(phases["ct_25"].array, phases["ct_25"].grid.apply_affine(TO_MR))}
    series = {
        "MR": study.write_series(export / "MR", mr, "MR", "T1"),
        "diagnostic": study.write_series(export / "diagnostic", scans["diagnostic"], "CT", "Abdomen"),
    }
    for name, ct in phases.items():
        scans[name] = ct
        series[name] = study.write_series(export / "CT" / name, ct, "CT", f"4D-CT {int(name[3:])}%", frame_uid)
    study.write_rigid_registration(export / "REG.dcm", series["ct_50"], series["MR"], TO_MR, "Approved")
    square = np.array([[-2.5, -2.5], [2.5, -2.5], [2.5, 2.5], [-2.5, 2.5]])
    for name in ("MR", "diagnostic", "ct_00"):
        grid = scans[name].grid
        polygons = [grid.to_world(grid.size // 2 + np.column_stack([square, [k] * 4])) for k in range(5)]
        structures = {"GTV": Structure("GTV", (1, 0, 0), polygons)}
        study.write_structure_set(directory / f"RS_{name}.dcm", series[name], structures, name)
    return directory


def read(**values):
    return read_parameters(ContourParameters, values)


def shift_tumour(contours):
    """Return only the tumour of `contours`, moved by `CORRECTION_MM`."""
    tumour = Segmentation((contours.segments[TUMOUR_INDEX],), contours.grid)
    return tumour.warp(replace(Transform.identity(), matrix=make_affine(offset=-CORRECTION_MM)), contours.grid)


def measure_tumour_offset(result, abdomen, name):
    true_centroid = abdomen.true_contours[name].segments[TUMOUR_INDEX].centroid
    return result.phases[name].contours.segments[-1].centroid - true_centroid


def test_the_reg_of_an_export_is_offered_and_can_be_kept(root):
    values = {"contours": root / "RS_MR.dcm", "phases": root / "export/CT/ct_50", "method": "rigid"}
    record = run_contour_job(read(mr=root / "export", **values)).record
    assert record.metrics["offered_registrations"][0]["distance_mm"] < 8
    assert any("--initial-transform" in note for note in record.notes)

    result = run_contour_job(read(mr=root / "export", initial_transform=root / "export", **values))
    points = result.itv.grid.corners
    assert np.allclose(
        result.phases[result.reference].transform.to_moving(points), apply_affine(TO_MR, points), atol=0.01
    )
    assert not any("initial transform" in finding for finding in result.record.findings)
    assert "offered_registrations" not in result.record.metrics


@pytest.mark.parametrize(
    ("mr_path", "drawn_scan", "expected_name"),
    [
        (None, "MR", "MR"),
        (None, "ct_00", "CT 0%"),
        ("export", "ct_00", "CT 0%"),
        ("export/MR", "ct_00", "CT 0%"),
        ("export/CT/ct_00", "ct_00", "CT 0%"),
        (None, "diagnostic", "contoured CT"),
        ("export", "diagnostic", "contoured CT"),
        ("export/diagnostic", "diagnostic", "contoured CT"),
    ],
)
def test_an_rtstruct_selects_the_scan_that_it_references(root, mr_path, drawn_scan, expected_name):
    parameters = read(mr=mr_path and root / mr_path, contours=root / f"RS_{drawn_scan}.dcm", phases=root / "export")
    assert parameters.contoured_name == expected_name
    assert any("which is ignored" in remark for remark in parameters.provenance.remarks) == (mr_path == "export/MR")


def test_the_rtstruct_of_ct_contours_names_the_guided_phase(root):
    values = {"mr": root / "export", "contours": root / "RS_MR.dcm", "phases": root / "export"}
    assert read(ct_contours=root / "RS_ct_00.dcm", **values).guide_phase == "0%"


def test_an_unidentified_or_contradictory_scan_is_refused(root, abdomen, mr, phases):
    values = {"contours": abdomen.contours, "phases": phases}
    with pytest.raises(InputError, match=r"--drawn-on\): one of ct_00, ct_25, ct_50"):
        read(**values)
    with pytest.raises(InputError, match="must be one of ct_00"):
        read(drawn_on="ct_75", **values)
    with pytest.raises(InputError, match="omit mr"):
        read(mr=mr, drawn_on="ct_00", **values)
    with pytest.raises(InputError, match="more than one RTSTRUCT"):
        read(contours=root, phases=root / "export")
    with pytest.raises(InputError, match="--warped-mr"):
        read(mr=root / "export/MR", contours=root / "RS_ct_00.dcm", phases=root / "export", warped_mr=True)


def test_the_drawn_phase_keeps_its_contours_and_a_correction_spreads_with_the_motion(abdomen):
    drawn, truths = abdomen.true_contours["ct_50"], abdomen.true_contours
    phases = {name: downsample_image(ct) for name, ct in abdomen.phases.items()} | {"ct_50": abdomen.phases["ct_50"]}
    result = map_contours(phases["ct_50"], drawn, phases, corrections={"ct_00": shift_tumour(truths["ct_00"])})
    for segment, expected in zip(result.phases["ct_50"].contours.segments, drawn.segments, strict=True):
        assert np.array_equal(segment.to_array(drawn.grid), expected.to_array(drawn.grid))
    assert not result.phases["ct_50"].uncertainty.array.any()
    assert result.phases["ct_25"].uncertainty.array.min() > 1
    assert measure_tumour_offset(result, abdomen, "ct_00")[0] == pytest.approx(7.5, abs=1.5)
    assert 1.5 < measure_tumour_offset(result, abdomen, "ct_25")[0] < 6
    assert (
        np.linalg.norm(result.phases["ct_00"].contours.segments[1].centroid - truths["ct_00"].segments[1].centroid) < 3
    )
    record = result.record
    assert "MR" not in " ".join([*record.findings, *record.notes, *(check["name"] for check in record.checks)])


def test_a_guide_on_another_phase_corrects_the_mr_registration_of_every_phase(abdomen, mr, phases):
    guide = shift_tumour(abdomen.true_contours["ct_00"])
    guide = replace(guide, segments=(replace(guide.segments[0], name="GTV_CT"),))
    result = map_contours(
        mr, abdomen.contours, {name: phases[name] for name in ("ct_00", "ct_50")}, structures="tumour",
        ct_contours=guide, guide_phase="ct_00", pair={"Tumour": "GTV_CT"},
    )  # fmt: skip
    assert [segment.name for segment in result.itv.segments] == ["Tumour"]
    for name in result.phases:
        assert measure_tumour_offset(result, abdomen, name)[0] == pytest.approx(CORRECTION_MM[0], abs=2.5)
    assert np.linalg.norm(measure_tumour_offset(result, abdomen, "ct_00") - CORRECTION_MM) < 2.5
    assert result.record.metrics["guide_structures"][0]["phase"] == "ct_00"


def test_a_small_edit_on_one_phase_reaches_the_other(abdomen, mr):
    truth = abdomen.true_contours["ct_00"]
    tumour = truth.segments[TUMOUR_INDEX]
    distances = np.linalg.norm(to_numpy(truth.grid.points()) - tumour.centroid - (17, 0, 0), axis=-1)
    edited = replace(tumour, mask=crop_mask(tumour.to_array(truth.grid) | (distances < 9), truth.grid))
    cts = {name: abdomen.phases[name] for name in ("ct_00", "ct_50")}
    corrections = {"ct_00": replace(truth, segments=(edited,))}
    result = map_contours(mr, abdomen.contours, cts, structures="Tumour", corrections=corrections)
    own, other = (phase.contours.segments[0] for phase in result.phases.values())
    assert np.array_equal(own.to_array(truth.grid), edited.to_array(truth.grid))
    tip = np.add(other.centroid, (20, 0, 0))
    assert np.linalg.norm(other.mask.grid.get_voxel_positions(other.mask.array) - tip, axis=1).min() < 5.5
    assert other.volume_ml == pytest.approx(edited.volume_ml, abs=(edited.volume_ml - tumour.volume_ml) / 2)
    assert result.record.metrics["structures"][0]["uncertainty_mm"]["ct_00"] == 0


def test_contours_of_a_diagnostic_ct_are_propagated_within_one_of_its_organs(abdomen, phases):
    drawn = abdomen.true_contours["ct_00"]
    diagnostic = Image(phases["ct_00"].array, phases["ct_00"].grid.apply_affine(TO_MR))
    contours = drawn.warp(replace(Transform.identity(), matrix=np.linalg.inv(TO_MR)), drawn.grid.apply_affine(TO_MR))
    result = map_contours(diagnostic, contours, {"CT": phases["ct_50"]}, structures="Tumour", roi_structures="Liver")
    true_centroid = abdomen.true_contours["ct_50"].segments[TUMOUR_INDEX].centroid
    assert np.linalg.norm(result.phases["CT"].contours.segments[0].centroid - true_centroid) < 3
    assert list(result.record.metrics["matches"]) == ["the contoured CT and CT"]
    assert result.record.metrics["roi"]["structures"] == ["Liver"]


def test_structures_are_paired_under_other_names_and_a_refusal_lists_both_sides(abdomen):
    truth = abdomen.true_contours["ct_50"]
    renamed = replace(
        truth, segments=(replace(truth.segments[0], name="Leber"), replace(truth.segments[4], name="V=1"))
    )
    with pytest.raises(InputError, match=r"The MR has 'Liver', 'Spleen', .*; the CT has 'Leber', 'V=1'"):
        match_structures(abdomen.contours, renamed, truth.grid)
    with pytest.raises(InputError, match=r"got 'Leber=Liver'\. The MR has 'Liver'"):
        match_structures(abdomen.contours, renamed, truth.grid, ["Leber=Liver"])
    matches = match_structures(abdomen.contours, renamed, truth.grid, ["liver=leber", "Tumour=V=1"])
    assert {index: segment.name for index, segment in matches.items()} == {0: "Leber", TUMOUR_INDEX: "V=1"}


def test_findings_of_structures_that_are_not_chosen_are_dropped(abdomen, mr, phases):
    contours = replace(abdomen.contours, findings=("'Spleen' has a gap.", "'Liver' has a gap.", "The file is short."))
    chosen = read(mr=mr, contours=contours, phases=phases, structures=["5", "LIVER"]).contours
    assert [segment.name for segment in chosen.segments] == ["Liver", "Tumour"]
    assert chosen.findings == ("'Liver' has a gap.", "The file is short.")
    with pytest.raises(InputError, match=r"names 'GTV', but the structures are 'Liver', .*'Tumour'"):
        read(mr=mr, contours=contours, phases=phases, structures="GTV")
