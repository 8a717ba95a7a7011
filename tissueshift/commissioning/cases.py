"""What a commissioning case consists of, and the measurements that all cases share."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tissueshift.apply.job import apply_transform
from tissueshift.commissioning.files import STRUCTURE_SET_FILE, PhantomFiles
from tissueshift.commissioning.measurements import (
    AFTER_TG132,
    MIN_READ_DICE,
    ROUNDING_MM,
    Measurement,
    ScanPair,
    convert_to_masks,
    measure_image_transfer,
)
from tissueshift.commissioning.scans import PhantomScan
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_dice
from tissueshift.core.outputs import JobResult
from tissueshift.core.provenance import Source
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.transform import Transform
from tissueshift.io.dicom.contents import Sourced
from tissueshift.io.scans import read_contours
from tissueshift.io.transforms import read_transform
from tissueshift.report.results import write_result


@dataclass(frozen=True)
class Case:
    """One test: the scans that are registered, and the function that registers and measures them."""

    name: str  # its directory in `results`
    title: str
    description: str
    fixed_scans: Sequence[PhantomScan]  # one scan, or the phases of a 4D-CT
    moving_scan: PhantomScan
    measure: Callable[["CaseRun"], Iterable[Measurement]]


@dataclass
class CaseRun:
    """The state of one case while it runs."""

    case: Case
    files: PhantomFiles
    device: str
    records: dict[str, Record] = field(default_factory=dict)  # of each job, by its directory in the output directory
    sources: dict[PhantomScan, Source] = field(default_factory=dict)  # of the scans that a job has read
    notes: list[str] = field(default_factory=list)  # figures that have no limit

    def save_result(self, result: JobResult, name: str) -> Path:
        """Write `result` as its command does, to `results/NAME`, and return that directory."""
        (directory := self.files.directory / "results" / name).mkdir(parents=True)
        write_result(result, directory)
        self.records[f"results/{name}"] = result.record
        return directory

    def apply_transform(self, transform: Path, path: Path, scan: PhantomScan, name: str, inverse: bool = False) -> Path:
        """Move the file at `path` onto `scan` with `apply`, into `results/NAME`, and return the moved file's path."""
        directory, reference = self.files.directory / "results" / name, self.files.get_scan_path(scan)
        with tempfile.TemporaryDirectory() as temporary:
            record = apply_transform(
                transform, [path], temporary, reference=reference, inverse=inverse, device=self.device
            )
            # With its hidden file list, the copy would count as another run's result, which --replace keeps.
            shutil.copytree(temporary, directory, ignore=shutil.ignore_patterns(".*"))
        self.records[f"results/{name}"] = record
        return directory / "carried" / path.name

    def read_structure_set(self, path: Path, scan: PhantomScan) -> Segmentation:
        """Read the RTSTRUCT at `path`, which must be in the frame of reference of `scan`."""
        return read_contours(path, Sourced(self.files.images[scan], self.sources[scan])).content

    def measure_import(self, pair: ScanPair, fixed_image: Image, moving_image: Image) -> Iterator[Measurement]:
        """Measure the images that a job read for `pair`, and the true REG as it is read."""
        yield measure_image_transfer(fixed_image, self.files.images[pair.fixed])
        yield measure_image_transfer(moving_image, self.files.images[pair.moving])
        errors_mm = pair.compute_errors(read_transform(self.files.get_registration_path(pair.fixed, pair.moving)))
        yield Measurement("Import: error of the true REG", errors_mm.max(), "maximum", ROUNDING_MM, source=AFTER_TG132)

    def measure_contour_import(self) -> Iterator[Measurement]:
        """Measure the moving scan's true RTSTRUCT as it is read."""
        scan = self.case.moving_scan
        contours = self.read_structure_set(self.files.get_scan_path(scan) / STRUCTURE_SET_FILE, scan)
        masks = convert_to_masks(contours)
        for name, truth in scan.compute_masks(contours.grid).items():
            dice = compute_dice(masks[name], truth)
            yield Measurement(
                "Import: Dice of the true RTSTRUCT", dice, "minimum", MIN_READ_DICE, "", AFTER_TG132, name
            )


def measure_export(pair: ScanPair, exported: Transform, transform_path: Path) -> Measurement:
    """Compare the transform of an `exported` REG with the ITK file that was written beside it."""
    points = pair.samples[0]
    difference_mm = abs(exported.to_moving(points) - read_transform(transform_path).to_moving(points)).max()
    name = "Export: difference between the REG and transform.h5"
    return Measurement(name, difference_mm, "maximum", ROUNDING_MM, source=AFTER_TG132)
