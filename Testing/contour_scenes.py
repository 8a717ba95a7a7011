"""A small ContourMap result in an MRML scene, whose structures move by a known translation between two phases."""

from dataclasses import replace

import numpy as np
import slicer

from tissueshift.contour.itv import compute_itv
from tissueshift.contour.motion import PropagatedStructureStats, build_motion_rows, summarize_structure_motion
from tissueshift.contour.planning_volumes import compute_planning_volumes
from tissueshift.contour.volume_plan import plan_volumes
from tissueshift.core.affine import make_affine
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.outputs import Frames, NodeOutput, SceneUpdate
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.transform import Transform
from tissueshift.io.transforms import encode_transform
from tissueshift.scene.contour_phases import link_inputs, list_phases, select_phase
from tissueshift.scene.observer import observe_scene, track_result
from tissueshift.scene.reading import LABELMAP, read_segmentation_node
from tissueshift.scene.results import publish_update
from tissueshift.scene.runtime import save_scene
from tissueshift.scene.writing import add_node

GRID = Grid.from_centre((5, -7, 11), (24, 22, 20), (2, 2, 2))
OFFSETS = {"0%": 0, "50%": 2}  # in slices; the last phase is the reference
PAINTED = np.s_[15:17, 16:18, 18:20]


def make_mask(*regions):
    mask = np.zeros(GRID.shape, bool)
    for region in regions:
        mask[region] = True
    return mask


def make_contours(offset):
    tumour = Segment("GTV", 1, (1, 0, 0), crop_mask(make_mask(np.s_[4 + offset : 7 + offset, 4:7, 4:7]), GRID), "GTV")
    organ = Segment("Liver", 2, (0, 1, 0), crop_mask(make_mask(np.s_[3 + offset : 9 + offset, 10:14, 3:9]), GRID))
    return Segmentation((replace(tumour, segment_id="gtv"), replace(organ, segment_id="liver")), GRID)


def build_update(as_sequence, margin_mm, is_released_format):
    """The 95% radius grows towards the patient's left."""
    phases = {name: make_contours(offset) for name, offset in OFFSETS.items()}
    radii = dict.fromkeys(phases, Image(np.broadcast_to(np.linspace(2, 6, 24, dtype=np.float32), GRID.shape), GRID))
    plan = plan_volumes(phases["50%"].segments, phases, margin_mm)
    volumes = compute_planning_volumes(phases, GRID, plan, radii)
    structures = []
    for index, segment in enumerate(volumes.itv.segments):
        mapped = {name: phase.segments[index] for name, phase in phases.items()}
        stats = {
            name: PropagatedStructureStats(item.volume_ml, item.centroid.tolist(), radius_mm=3.0)
            for name, item in mapped.items()
        }
        structures.append(summarize_structure_motion(mapped["50%"], stats, segment))
    metrics = plan.metrics | {"planning_volumes": volumes.rows, "structures": structures, "reference_phase": "50%"}
    contents = {"motion": build_motion_rows(metrics), "itv": volumes.itv, "volumes": volumes.named}
    for role, offset in (("transform 0%", 0), ("transform", 2)):
        matrix = make_affine(offset=(0, 0, -2.0 * offset))
        contents[role] = encode_transform(replace(Transform.identity(), matrix=matrix))
    if as_sequence:
        contents |= {"sequence": Frames(phases), "uncertainty sequence": Frames(radii)}
    else:
        contents |= {f"contours {name}": phase for name, phase in phases.items()}
        contents |= {f"uncertainty {name}": image for name, image in radii.items()}
    if is_released_format:
        contents = {role: item for role, item in contents.items() if not role.startswith(("volumes", "uncertainty"))}
        contents["itv"] = compute_itv(phases.values(), GRID, margin_mm)
    outputs = {role: NodeOutput(role, content) for role, content in contents.items()}
    return SceneUpdate("Result", Record("contour", "cpu", metrics=metrics), outputs)


def publish_result(scene, as_sequence, margin_mm=0.0, is_released_format=False, cts=None):
    update = build_update(as_sequence, margin_mm, is_released_format)
    result = publish_update(scene, update)
    if as_sequence:
        browser = scene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode")
        browser.SetAndObserveMasterSequenceNodeID(result.nodes["sequence"].GetID())
        browser.SetSaveChanges(result.nodes["sequence"], True)
    if not is_released_format:
        track_result(result, update)
        cts = cts or [add_node(scene, Image(np.full(GRID.shape, -1000, np.int16), GRID), name) for name in OFFSETS]
        link_inputs(result, cts[0], cts)
        observe_scene(scene).update_results()
    return result


def show_phase(result, index):
    """Return the node that the Segment Editor would edit."""
    select_phase(result, phase := list_phases(result)[index])
    return phase.displayed


def paint(node, segment_id, region, mode="MODE_MERGE_MASK"):
    """Call what the Segment Editor's effects call."""
    brush = Segmentation((Segment("brush", 1, (0, 0, 0), crop_mask(make_mask(region), GRID)),), GRID)
    brush_node = add_node(node.GetScene(), brush, "brush")
    labelmap = brush_node.GetSegmentation().GetNthSegment(0).GetRepresentation(LABELMAP)
    logic = slicer.vtkSlicerSegmentationsModuleLogic
    assert logic.SetBinaryLabelmapToSegment(labelmap, node, segment_id, getattr(logic, mode))
    node.GetScene().RemoveNode(brush_node)


def read_masks(node):
    return {segment.name: segment.to_array(GRID) for segment in read_segmentation_node(node).segments}


def reopen_scene(scene, path):
    save_scene(scene, path)
    scene.Clear()
    assert scene.ReadFromMRB(str(path), True)
