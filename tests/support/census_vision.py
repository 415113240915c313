"""The census's images for types whose processors need `fp8kit[vision]`. They run in a process of their own.

PyPI's torchvision does not import beside a CPU build of torch, and transformers then imports no model. So `make` puts
it beside the environment, without its compiled ops. Its transforms are plain torch.
"""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

SITE = Path(__file__).parents[2] / "build/torchvision"
INSTALLED = importlib.util.find_spec("torchvision") is not None


def cells_with_vision(model_types, folder):
    """Each type's checkpoint stays in `folder`, at TYPE/out."""
    subprocess.run([sys.executable, __file__, folder, *model_types], check=True)
    return json.loads((folder / "cells.json").read_text())


def _admit_extra():
    """Before transformers is imported, since it looks for a package only once."""
    import torch

    sys.path.append(str(SITE))
    if not INSTALLED:
        for name in ("nms", "qnms"):  # it registers their shapes even if it has no ops
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


if __name__ == "__main__":
    _admit_extra()
    from census_sight import image_cell

    root = Path(sys.argv[1])
    (root / "cells.json").write_text(json.dumps({kind: image_cell(kind, root / kind) for kind in sys.argv[2:]}))
