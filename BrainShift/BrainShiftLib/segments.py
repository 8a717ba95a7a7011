"""The selection of one segment as an input, and its way into the Segment Editor."""

import re
from typing import Any

import slicer
from slicer.i18n import tr as _

from tissueshift.core.errors import InputError
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.inputs import NamedInput
from tissueshift.jobs import BRAIN
from tissueshift.scene.fingerprints import get_modification_stamp
from tissueshift.scene.reading import LABELMAP, read_segmentation_node
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.runtime import Node
from tissueshift.scene.writing import make_node_name

NEW_SEGMENT_COLOUR = (1.0, 0.25, 0.2)


class SegmentSelector:
    """A node selector, and a combo box that lists the segments if that node is a segmentation.

    The first segment whose name matches `namePattern` is preselected. Unlike `qMRMLSegmentSelectorWidget`, it also
    takes label maps and models, and `PanelSettings` can store both widgets.
    """

    def __init__(self, nodeSelector: Any, segmentBox: Any, namePattern: str) -> None:
        self._nodeSelector, self._segmentBox, self._namePattern = nodeSelector, segmentBox, namePattern
        self._items: list[tuple[Node, str, str]] = []  # the node, and each segment's ID and name
        self._cached: tuple[object, Segmentation] | None = None  # with the modification stamp of its node
        nodeSelector.connect("currentNodeChanged(bool)", self.updateItems)
        segmentBox.hide()

    def updateItems(self) -> None:
        """List the current segments. The selected one stays selected when others are added, renamed or removed."""
        node, box = self._getSegmentationNode(), self._segmentBox
        items = []
        if node:
            segmentation = node.GetSegmentation()
            items = [(node, key, segmentation.GetSegment(key).GetName()) for key in segmentation.GetSegmentIDs()]
        if items == self._items:
            return
        selected = self._items[box.currentIndex][:2] if box.currentIndex >= 0 else None
        indices = [index for index, item in enumerate(items) if item[:2] == selected]
        indices += [index for index, item in enumerate(items) if re.search(self._namePattern, item[2], re.IGNORECASE)]
        self._items, wasBlocked = items, box.blockSignals(True)
        box.clear()
        box.addItems([name for *_key, name in items])
        box.currentIndex, box.visible = -1, len(items) > 1
        box.blockSignals(wasBlocked)
        box.currentIndex = (*indices, 0)[0] if items else -1

    def readInput(self) -> NamedInput | Node | None:
        """Return the selected segment, or a node that is no segmentation. An empty segment raises `InputError`."""
        self.updateItems()  # a script may have added or reordered segments
        if not (node := self._getSegmentationNode()):
            self._cached = None
            return self._nodeSelector.currentNode()
        index = max(self._segmentBox.currentIndex, 0)
        name = self._items[index][2] if self._items else node.GetName()
        emptyError = InputError(_("'{name}' is empty; draw it, or choose another segment.").format(name=name))
        labelmap = self._items and node.GetSegmentation().GetNthSegment(index).GetRepresentation(LABELMAP)
        if not self._items or (labelmap and labelmap.IsEmpty()):  # reading it would add an error to Slicer's log
            raise emptyError
        stamp = node.GetID(), get_modification_stamp(node, BRAIN.name), node.GetSegmentation().GetSegmentIDs()
        if not self._cached or self._cached[0] != stamp:
            self._cached = stamp, read_segmentation_node(remove_result_transform(node, BRAIN.name))
        segment = self._cached[1].segments[index]
        if not segment.volume_ml:
            raise emptyError
        return NamedInput(segment.name, Segmentation((segment,), self._cached[1].grid))

    def openEditor(self, volume: Node, nodeName: str, segmentName: str) -> Node:
        """Open the selected segment, or else a new one on `volume`, in the Segment Editor, and return its node."""
        if not (node := self._getSegmentationNode()):
            node = slicer.mrmlScene.AddNewNodeByClass(
                "vtkMRMLSegmentationNode", make_node_name(slicer.mrmlScene, nodeName)
            )
            node.SetReferenceImageGeometryParameterFromVolumeNode(volume)
        node.CreateDefaultDisplayNodes()
        node.SetDisplayVisibility(True)
        if not node.GetSegmentation().GetNumberOfSegments():
            node.GetSegmentation().AddEmptySegment("", segmentName, NEW_SEGMENT_COLOUR)
        self._nodeSelector.setCurrentNode(node)
        self.updateItems()
        slicer.util.selectModule("SegmentEditor")
        editor = slicer.util.getModuleWidget("SegmentEditor").editor
        editor.setSegmentationNode(node)
        editor.setSourceVolumeNode(volume)
        editor.setCurrentSegmentID(self._items[self._segmentBox.currentIndex][1])
        return node

    def _getSegmentationNode(self) -> Node | None:
        node = self._nodeSelector.currentNode()
        return node if node and node.IsA("vtkMRMLSegmentationNode") else None
