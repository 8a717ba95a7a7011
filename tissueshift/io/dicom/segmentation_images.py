"""Reading a DICOM Segmentation (SEG) of the type BINARY, FRACTIONAL or LABELMAP."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.segmentation import Colour, Segment, Segmentation, make_label_colour
from tissueshift.io.dicom.datasets import get_functional_group, open_dataset
from tissueshift.io.dicom.headers import parse_slices
from tissueshift.io.dicom.layout import SliceLayout, extend_layout, infer_layout, rasterize_sections
from tissueshift.io.dicom.pixels import decode_frames
from tissueshift.io.dicom.terminology import read_terminology
from tissueshift.io.limits import MAX_STRUCTURE_COUNT, require_within_limit


def read_segmentation_image(path: Path, scan_layout: SliceLayout | None) -> Segmentation:
    """Read the SEG at `path`, onto the grid of `scan_layout` if it has that scan's pixels, or else onto its own."""
    with open_dataset(path) as dataset:
        slices, frame_items = parse_slices(dataset, path), dataset.PerFrameFunctionalGroupsSequence
        require_within_limit(len(dataset.SegmentSequence), MAX_STRUCTURE_COUNT, "structures", path, "export fewer")
        descriptions = {int(item.SegmentNumber): _read_description(item) for item in dataset.SegmentSequence}
        is_label_map = dataset.SegmentationType == "LABELMAP"
        frame_segment_numbers = [
            get_functional_group(dataset, item, "SegmentIdentificationSequence").get("ReferencedSegmentNumber")
            for item in frame_items
        ]
        threshold = int(dataset.get("MaximumFractionalValue") or 1) / 2
        measures = get_functional_group(dataset, frame_items[0], "PixelMeasuresSequence")
        frame_spacing_mm = abs(float(measures.get("SpacingBetweenSlices") or 0))
        thickness_mm = frame_spacing_mm or abs(float(measures.get("SliceThickness") or 0))
    if not slices or any(abs(slice_.axes - slices[0].axes).max() > 1e-3 for slice_ in slices):
        raise InputError(
            f"The frames of {path} have no patient position or are not parallel; export the SEG on a scan's slices."
        )
    axes, size = slices[0].axes, np.array(slices[0].size)
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * (size - 1) @ axes.T
    sections = [slice_.position + corners for slice_ in slices]
    layout = None
    if scan_layout and _matches_scan_sampling(scan_layout, axes, frame_spacing_mm):
        layout = extend_layout(scan_layout, sections, path)
    layout = layout or infer_layout(sections, axes, thickness_mm, path)
    with open_dataset(path, include_pixels=True) as dataset:
        pixels = decode_frames(dataset).reshape(len(slices), *size[::-1])
    if pixels.max() == 1:  # some writers store a binary mask as FRACTIONAL without scaling it
        threshold = 1

    def rasterize_segment(segment_number: int, frame_indices: list[int]) -> Image:
        def rasterize_slice(section_indices: list[int], window: Grid) -> np.ndarray:
            plane = np.zeros(window.shape[1:], bool)
            for frame_index in (frame_indices[index] for index in section_indices):
                i, j = window.to_index(slices[frame_index].position)[:2].round().astype(int)
                values = pixels[frame_index, max(-j, 0) :, max(-i, 0) :]
                is_inside = values == segment_number if is_label_map else values >= threshold
                region = plane[max(j, 0) :, max(i, 0) :][: is_inside.shape[0], : is_inside.shape[1]]
                region |= is_inside[: region.shape[0], : region.shape[1]]
            return plane

        return rasterize_sections(layout, [sections[index] for index in frame_indices], rasterize_slice)

    segments = []
    for number, (name, colour, segment_id, terminology) in descriptions.items():
        frame_indices = [index for index, other in enumerate(frame_segment_numbers) if is_label_map or other == number]
        if number and frame_indices:  # a label map also describes its background, as segment 0
            mask = rasterize_segment(number, frame_indices)
            segments.append(Segment(name, number, colour, mask, "", segment_id, terminology))
    return Segmentation(tuple(segments), layout.grid)


def _matches_scan_sampling(scan_layout: SliceLayout, axes: np.ndarray, frame_spacing_mm: float) -> bool:
    """Return whether frames have the scan's pixels and spacing. Thicker ones would leave some of its slices empty."""
    grid = scan_layout.grid
    max_spacing_mm = 1.5 * grid.spacing[2] * np.diff(scan_layout.slice_positions).max(initial=1)
    return bool(abs(grid.index_to_world[:3, :2] - axes).max() < 1e-3 and frame_spacing_mm <= max_spacing_mm)


def _read_description(item: Dataset) -> tuple[str, Colour, str, str]:
    """Return the name, colour, ID and terminology in an item of the Segment Sequence."""
    number = int(item.SegmentNumber)
    colour = make_label_colour(number)
    if len(cielab := np.ravel(item.get("RecommendedDisplayCIELabValue") or ())) == 3:
        from highdicom.color import CIELabColor

        colour = tuple(channel / 255 for channel in CIELabColor.from_dicom_value(cielab.tolist()).to_rgb(clip=True))
    name = str(item.get("SegmentLabel") or f"Segment {number}")
    return name, colour, str(item.get("TrackingID") or ""), read_terminology(item)
