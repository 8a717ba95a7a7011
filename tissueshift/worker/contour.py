"""The worker's request that spreads a corrected contour to the other phases."""

from dataclasses import replace

from tissueshift.contour.transfer import transfer_contours
from tissueshift.core.record import ProgressCallback
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.transforms import decode_transform
from tissueshift.worker.messages import TransferContours


def transfer_to_phases(request: TransferContours, progress: ProgressCallback | None = None) -> dict[str, Segmentation]:
    """Return the response to `request`. `progress` takes the fraction done and a message."""
    source, transferred = decode_transform(request.transform), {}
    for index, (name, target) in enumerate(request.targets.items()):
        if progress:
            progress(index / len(request.targets), f"Spreading the correction to {name}")
        segments = tuple(segment for segment in request.contours.segments if segment.segment_id in target.segment_ids)
        contours = replace(request.contours, segments=segments)
        transferred[name] = transfer_contours(contours, source, decode_transform(target.transform), target.grid)
    return transferred
