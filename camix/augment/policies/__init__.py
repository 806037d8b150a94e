"""Mixing policies decide which pairs of examples are mixed, and how much."""

from camix.augment.policies import camixup, feedback, forgetting, policy

POLICIES = {
    "none": policy.no_mixing,
    "mixup": policy.mixup,
    "camixup": camixup.camixup,
    "forgetting": forgetting.forgetting,
    "feedback": feedback.feedback,
    "steered": feedback.steered,
}
