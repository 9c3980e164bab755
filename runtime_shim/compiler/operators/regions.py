"""torchvision's `roi_align`; see roi_align.comp."""

from runtime_shim.compiler.kernels.elementwise import copy_of
from runtime_shim.compiler.kernels.splitting import Cut, split, walk
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import chunks
from runtime_shim.compiler.tensor import F32, Tensor, constant, iota

_CUTS = (
    Cut({"result": 0, "boxes": 0}),
    Cut({"result": 1, "source": 1}),
    Cut({"source": 0, "image": 0}),
)
_WORK_PER_SAMPLE = 96
_USUAL_SAMPLES = 16  # For a bin whose samples depend on its box.


@operator("torchvision.roi_align.default")
def roi_align(
    planner: Planner,
    x: Tensor,
    rois: Tensor,
    spatial_scale: float,
    rows: int,
    columns: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Each of `rois` is an image's index, and then left, top, right and bottom."""
    images, channels, height, width = x.shape
    if rois.rank != 2 or rois.shape[1] != 5 or not (images and height and width):
        raise ValueError(f"boxes of shape {rois.shape} cannot be taken from images of {x.shape}")
    result = copy_of(planner, constant(0, F32, (rois.shape[0], channels, rows, columns)))
    if sampling_ratio > 0:
        usual = samples = sampling_ratio**2
    else:  # They are at least half a pixel apart, and a few may lie beside the image.
        usual, samples = _USUAL_SAMPLES, (2 * height + 8) * (2 * width + 8)
    operands = {"result": result, "source": x, "boxes": rois, "image": iota(images)}
    most = planner.limits.max_work // (usual * _WORK_PER_SAMPLE)
    for piece in split(planner, operands, _CUTS, most):
        part, source, boxes = piece["result"], piece["source"], piece["boxes"]
        views = [
            part,
            source.view(part.shape, (0, source.strides[1], 0, 0)),
            boxes.view(part.shape, (boxes.strides[0], 0, 0, 0)),
            iota(0).view(part.shape, (0, 0, columns, 1)),
        ]
        axes = walk(views, 4)
        for first, length in chunks(samples, planner.limits.max_loop // 2):
            planner.launch(
                "roi_align",
                part.count,
                axes,
                piece,
                work=part.count * _WORK_PER_SAMPLE * (1 if first else usual),
                can_fail=True,
                count=part.count,
                rows=rows,
                columns=columns,
                height=height,
                width=width,
                row_stride=source.strides[2],
                column_stride=source.strides[3],
                image_stride=source.strides[0],
                box_stride=boxes.strides[1],
                images=source.shape[0],
                all_images=images,
                ratio=sampling_ratio,
                first_sample=first,
                most_samples=length,
                scale=spatial_scale,
                RANK=len(axes),
                ALIGNED=aligned,
            )
    return result
