"""Mixing policies decide which pairs of examples are mixed, and how much."""

from camix.augment.policies import camixup, feedback, forgetting, mixup, steered

POLICIES = {
    "none": mixup.no_mixing,
    "mixup": mixup.mixup,
    "camixup": camixup.camixup,
    "forgetting": forgetting.forgetting,
    "feedback": feedback.feedback,
    "steered": steered.steered,
}
