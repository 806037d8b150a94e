"""BatchEnsemble (Wen, Tran and Ba, 2020)."""

import dataclasses

from camix.models.kinds.kind import Kind
from camix.models.layers import RANK1, Layers


@dataclasses.dataclass(frozen=True)
class BatchEnsemble(Kind):
    """`size` members that share each weight W: member i's is W ∘ (rᵢ sᵢᵀ) (Wen et al., 2020).

    The members also share BatchNorm and each step's B examples. r and s learn at
    `rank1_learning_rate_factor` times the rate.
    """

    size: int = 4
    rank1_learning_rate_factor: float = 1.0
    title = "BatchEnsemble"

    def members(self, train: bool) -> int:
        """`size`, in training and in prediction."""
        return self.size

    def layers(self, plain: Layers) -> Layers:
        """Layers with a pair of rank-1 factors for each member."""
        return dataclasses.replace(plain, members=self.size)

    def clean_members(self) -> int:
        """The first of several, as in the code of Wen et al. (2021)."""
        return int(self.size > 1)

    def rate_factors(self) -> dict[str, float]:
        """The factor for r and s."""
        return dict.fromkeys(RANK1, self.rank1_learning_rate_factor)
