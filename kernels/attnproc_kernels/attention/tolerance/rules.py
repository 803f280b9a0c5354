"""The numbers that define a plan, for the kernels and the reference alike. Nothing here needs Triton.

Smaller samples, half the centroids or half the probes make planning cheaper, but then more tiles must be kept, which
takes back most of the gain even at the shortest lengths.
"""

from dataclasses import dataclass

from attnproc_kernels.attention.problem import MOST_SPANS


@dataclass(frozen=True)
class Rules:
    dim: int

    tile: int = 128  # Queries that share a block-sparse list, and keys that are kept or skipped together.
    # Keys that are pooled into one. With 32 a tenth fewer tiles are kept, but the pooled keys cost more than that
    # saves. 128 is no faster at the shortest lengths, where planning costs most.
    group: int = 64
    # Beyond this many key tiles, neighbours are kept or skipped together, as one span, so that memory stays linear.
    max_spans: int = MOST_SPANS

    moment_samples: int = 1024  # Tokens that give a side's mean and covariance.
    # Added to the metric's diagonal, as a share of the mean variance. Without it a token could lie far out unnoticed,
    # in a direction in which the sample does not vary.
    ridge: float = 0.3
    # After one k-means iteration, these cluster about as well as 1,024 centroids that are only sampled.
    centroids: int = 128
    kmeans_samples: int = 8192  # Tokens in that iteration.
    kmeans_splits: int = 8  # Programs that share them.
    bins: int = 64  # They order a cluster's tokens along the axis from the previous centroid to the next.
    # An outlier lies beyond this multiple of the mean distance, or this many standard deviations above the mean.
    # The probes say nothing about such a token, so it is never approximated.
    outlier_ratio: float = 2.0
    outlier_deviations: float = 4.0
    # Added to the limit for low-variance outliers, in standard deviations of a channel. Less is harmless, however rare.
    low_variance_margin: float = 0.25

    # Risk is measured in halvings. One halving is the fall in log2(risk) that a head's error may need in order to
    # halve. It grows with the spread of the scores within a group.
    levels: int = 64
    levels_per_halving: int = 4
    min_halving: float = 1.25
    halving_per_spread: float = 1.5

    probes: int = 256  # Evenly spaced queries that are computed exactly.
    draws: int = 64  # Importance-sampled queries: once for the error of quantisation, and again for the audit.
    uniform_share: float = 0.25  # The uniform part of their distribution. It bounds the weight of any one draw.
    # The allowance for what a sample missed: this many more queries that are as bad as its worst.
    unseen: int = 3
    max_unseen_error: float = 4.0  # The most that one of those counts for, in squared norms of a typical output.
    # Where a cut leaves a probe less of its row sum than this, cancellation hides its error, which counts as total.
    min_sum_left: float = 2.0**-6
    margin: float = 0.95  # The share of the tolerance that a plan aims for.
    quantisation_share: float = 0.6  # The largest share of the tolerance that quantisation may take.
    # The most noise that quantisation may add to any query's scores, in tolerances. Beyond it, a few queries that are
    # torn between two keys can hold all the error, and the draws miss them.
    max_score_noise: float = 6.0
    # How far from their mean the farthest of ordinary keys lies, in halves of a channel's range. An outlier's score is
    # noisier, and a single query can hold all its error, so `max_score_noise` shrinks with the cube of a larger radius.
    typical_radius: float = 0.45
    max_spread: float = 40.0  # The largest spread that a query's importance allows for. More would overflow.
    max_kept: float = 0.85  # Beyond this share of the tiles the exact kernel is as fast.

    def span_bits(self, keys: int) -> int:
        """A span of a block-sparse list is 2 ** this many tiles."""
        return ((keys - 1) // (self.tile * self.max_spans)).bit_length()
