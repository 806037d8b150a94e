"""A run is stale only if code that its training used has changed."""

import pytest
from helpers import tiny_config

from camix.plugins import digests
from camix.runs import record
from camix.runs.identity import Config
from camix.runs.record import code_fingerprint

SINGLE = {"ensemble__method": "single"}
CONVNET = {"model__name": "convnet"}


def my_blend(key, lam, own, partner):
    return own, lam


@pytest.mark.parametrize(
    ("module", "old", "new", "unaffected", "affected"),
    [
        ("trainer", "_NO_STEP = 2**31", "_NO_STEP = 2**30", {"model__name": "forest"}, {}),
        ("data.batches", "[seed, epoch, s]", "[epoch, seed, s]", {"model__name": "forest"}, {}),
        ("models.ops", "g - spread(mean_g)", "g", {"model__name": "forest"}, {}),
        ("models.kinds.batch_ensemble", "1.0 - 2.0", "1.0 - 3.0", SINGLE, {}),
        (
            "models.kinds.batch_ensemble",
            "1.0 - 2.0",
            "1.0 - 3.0",
            SINGLE,
            {"ensemble__method": "rank1"},
        ),
        (
            "models.kinds.baselines",
            "losses.sum()",
            "losses.mean()",
            {},
            {"ensemble__method": "deep"},
        ),
        (
            "models.kinds.baselines",
            "losses.sum()",
            "losses.mean()",
            {},
            {"mixing__blend": my_blend},
        ),
        ("models.backbones.small", "width * 2**stage", "width", {}, CONVNET),
        ("models.backbones.airbench", "5e-4", "5e-3", {}, CONVNET | {"model__whiten": True}),
        ("optim.update_rules", "nesterov=True", "nesterov=False", {}, {"train__optimizer": "sgd"}),
        ("optim.update_rules", "nesterov=True", "nesterov=False", {}, {"train__optimizer": "sam"}),
        ("augment.image_ops", "255", "254", {}, {"augment__augmix": True}),
        ("metrics.metric", "np.float64", "np.float32", None, {}),
        ("trainer", "One update,", "One step,", {}, None),
        ("training.recipe", "is larger than the", "exceeds the", {}, None),
        ("tools.files.label_tables", "return", "yield", {}, None),
        ("runs.journal", "KEPT = 2", "KEPT = 3", {}, None),
        ("models.kinds", '"tabm": TabM,', '"tabm": TabM, "new": TabM,', {}, None),
        ("runtime.progress", "return", "yield", {}, None),
        ("report.study_tables", "return", "yield", {}, None),
    ],
)
def test_only_code_that_the_run_uses_counts(module, old, new, unaffected, affected, monkeypatch):
    source, edited = digests._source, f"camix.{module}"
    assert old.encode() in source(edited)
    cases = [(own, own is affected) for own in (unaffected, affected) if own is not None]
    configs = [tiny_config(**{"mixing__method": "mixup"} | own) for own, _ in cases]
    before = [*(code_fingerprint(Config(x)) for x in configs)]

    def after_the_edit(name):
        return source(name).replace(old.encode(), new.encode()) if name == edited else source(name)

    monkeypatch.setattr(digests, "_source", after_the_edit)
    changed = [code_fingerprint(Config(x)) != was for x, was in zip(configs, before, strict=True)]
    assert changed == [counts for _, counts in cases]


def test_every_starting_point_is_a_definition():
    for place in [*record._ALGORITHM, *record._RESULTS, *record._SWITCHED_ON_BY.values()]:
        assert digests._definition(digests._source(place[0]), *place)[0].startswith(("[Cl", "[Fu"))
