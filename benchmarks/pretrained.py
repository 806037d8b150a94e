"""Whether Mixup and ensembles compound on pretrained features.

camix reproduce benchmarks/pretrained.py --config.data.name=FOLDER
"""

from pathlib import Path

from camix import Experiment

PROBE = f"{Path(__file__).parents[1] / 'examples' / 'probe.py'}:Probe"
DINO = {"model.pretrained": "facebook/dinov2-small"}
RESNET = {"model.pretrained": "timm/resnet18.a1_in1k", "data.image_size": 96}  # For a CPU.
POLICIES = {"none": "no mixing", "mixup": "Mixup", "camixup": "CAMixup"}
HEADS = [("single", "none"), ("single", "mixup"), *(("batch", policy) for policy in POLICIES)]


def frozen(title: str, model: dict) -> list[dict]:
    """The probe at several penalties, to choose among on validation; then the heads."""
    probes = [
        {"model.name": PROBE, "model.options.c": c, "label": f"{title}, probe, C={c}"}
        for c in (0.01, 0.03, 0.1, 0.3, 1)
    ]
    heads = [
        {"ensemble.method": kind, "mixing.method": x, "label": f"{title}, {kind}, {POLICIES[x]}"}
        for kind, x in HEADS
    ]
    return [model | row for row in probes + heads]


ADAPTERS = [
    {"model.finetune": "adapters", "mixing.method": x, "label": f"Adapters, {POLICIES[x]}"}
    for x in ("none", "mixup")
]
EXPERIMENT = Experiment(
    title="Pretrained features",
    rows=[*frozen("DINOv2", DINO), *frozen("ResNet-18", RESNET), *(RESNET | x for x in ADAPTERS)],
    config="photos",
    seeds=1,
)
