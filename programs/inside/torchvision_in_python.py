"""A shim that lets torchvision import beside a build of torch that its kernels do not fit."""

import sys
from types import ModuleType

from after_import import after_import


@after_import("torchvision.extension")
def _leave_out_the_kernels_shapes(_):
    """That module raises where the kernels did not load. Only torch.compile needs it."""
    name = "torchvision._meta_registrations"
    sys.modules[name] = ModuleType(name)


@after_import("torchvision.ops")
def _replace_the_nms_kernel(ops):
    def nms(boxes, scores, iou_threshold):
        overlaps = ops.box_iou(boxes, boxes) > iou_threshold
        order = scores.argsort(descending=True, stable=True)
        kept = []
        for index in order.tolist():
            if not overlaps[index, kept].any():
                kept.append(index)
        return order.new_tensor(kept)

    ops.nms = nms
