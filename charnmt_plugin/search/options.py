"""The options of beam search and sampling, and their validation."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from charnmt_plugin.errors import InputError

if TYPE_CHECKING:  # Every command imports this module for its flags.
    import numpy as np

MAX_BEAM = 1_000
MAX_LENPEN = 50  # Above this, length ** lenpen can overflow.
# The default margins. A subword step spans several characters, so scores vary more from one step to the next.
CHARACTER_MARGIN, SUBWORD_MARGIN = 2, 3
PRUNE_MARGIN_HELP = (
    "drop hypotheses this many nats behind the best; 0 disables pruning "
    f"(default: {CHARACTER_MARGIN} for character output, {SUBWORD_MARGIN} for subwords)"
)


@dataclass(frozen=True)
class SamplingOptions:
    """At most one of `top_k` and `top_p` is set. With neither, sampling uses the whole distribution."""

    top_k: int | None
    top_p: float | None
    seed: int


def build_sampling_options(sampling: bool, top_k: int | None, top_p: float | None, seed: int) -> SamplingOptions | None:
    """Validate the sampling arguments. Return None for beam search."""
    if not sampling and (top_k, top_p) != (None, None):
        raise InputError("--sampling-topk and --sampling-topp need --sampling. Pass it, or remove them.")
    if top_k is not None and top_p is not None:
        raise InputError("--sampling-topk and --sampling-topp are mutually exclusive. Remove one.")
    if top_k is not None and top_k < 1:
        raise InputError(f"--sampling-topk {top_k} must be at least 1.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--sampling-topp {top_p} must be above 0 and at most 1.")
    return SamplingOptions(top_k, top_p, seed) if sampling else None


@dataclass(frozen=True)
class SearchOptions:
    """The search's options. All but `prune_margin` and `sampling_options` have fairseq's names and meanings."""

    beam: int = 5
    nbest: int = 1
    lenpen: float = 1.0
    unkpen: float = 0.0
    temperature: float = 1.0
    min_len: int = 1
    max_len_a: float = 0.0
    max_len_b: int | None = None  # With neither set, the limit depends on the source and the training data.
    prune_margin: float | None = None  # In nats. 0 disables pruning, and None selects the default.
    sampling_options: SamplingOptions | None = None  # Replaces beam search with `nbest` samples.

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= MAX_BEAM:
            raise InputError(f"--beam {self.beam} must be from 1 to {MAX_BEAM:,}.")
        if not 1 <= self.nbest <= MAX_BEAM:
            raise InputError(f"--nbest {self.nbest} must be at least 1 and at most {MAX_BEAM:,}.")
        if not abs(self.lenpen) <= MAX_LENPEN:
            raise InputError(
                f"--lenpen {self.lenpen} must be from -{MAX_LENPEN} to {MAX_LENPEN}. Typical values are 0 to 2."
            )
        if not self.unkpen > -math.inf:
            raise InputError(f"--unkpen {self.unkpen} must be a finite number, or inf to forbid <unk>.")
        if not math.isfinite(self.max_len_a):
            raise InputError(f"--max-len-a {self.max_len_a} must be a finite number.")
        if not self.temperature > 0:
            raise InputError(f"--temperature {self.temperature} must be above 0.")
        if self.prune_margin is not None and not self.prune_margin >= 0:
            raise InputError(f"--prune-margin {self.prune_margin} must be at least 0, which disables pruning.")

    def validate_nbest(self) -> None:
        """Reject an n-best list that the beam cannot fill. fairseq's commands accept it, and print fewer entries."""
        if self.nbest > self.hypotheses_per_source:
            raise InputError(f"--nbest {self.nbest} exceeds --beam {self.beam}. Pass --beam {self.nbest} or more.")

    @property
    def hypotheses_per_source(self) -> int:
        return self.nbest if self.sampling_options else self.beam

    @property
    def has_explicit_max_length(self) -> bool:
        return self.max_len_b is not None or bool(self.max_len_a)

    def get_margin(self, target_merges: int) -> float:
        """Return the pruning margin in nats. It is infinite for an n-best list, which needs low-scoring entries."""
        if self.prune_margin == 0 or self.nbest > 1:
            return math.inf
        return self.prune_margin or (SUBWORD_MARGIN if target_merges else CHARACTER_MARGIN)


class SearchSettings(NamedTuple):
    """The options of a search, with the values that depend on the target vocabulary."""

    options: SearchOptions
    margin: float
    penalties: "np.ndarray"  # [vocab_size], float32: subtracted from each token's log-probability
    character_counts: "np.ndarray"  # [vocab_size]: each token's contribution to the output length
