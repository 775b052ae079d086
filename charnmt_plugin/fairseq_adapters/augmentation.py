"""Builds the augmenter that a task's flags request."""

import logging
from collections.abc import Sequence

from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.data.augmentation.augmenter import Augmenter
from charnmt_plugin.data.augmentation.config import DEFAULT_FRACTIONS
from charnmt_plugin.data.augmentation.corpus_checks import find_contradicted_kinds
from charnmt_plugin.data.augmentation.lexicon import learn_lexicon
from charnmt_plugin.data.augmentation.pair_editor import PairEditor
from charnmt_plugin.fairseq_adapters.config import BpeTruncationConfig, get_augmentation_fractions
from charnmt_plugin.models.config import format_flag

logger = logging.getLogger(__name__)


def build_augmenter(
    cfg: BpeTruncationConfig, metadata: CheckpointMetadata, sample: Sequence[tuple[str, str]]
) -> Augmenter | None:
    """Return None if `cfg` requests no augmentation. `sample` has training pairs, and is the same in every run."""
    fractions = get_augmentation_fractions(cfg)
    if cfg.augment:
        reasons = find_contradicted_kinds(sample)
        for kind in sorted(reasons.keys() - fractions.keys()):
            logger.info(f"--augment omits {kind.replace('_', ' ')}: in a sample of the corpus, {reasons[kind]}.")
        fractions = DEFAULT_FRACTIONS | dict.fromkeys(reasons, 0.0) | fractions
    fractions = {kind: fraction for kind, fraction in fractions.items() if fraction}
    if not fractions and not cfg.source_typos:
        return None
    lexicon = learn_lexicon(sample) if fractions else {}
    if fractions:
        flags = " ".join(format_flag(f"augment_{kind}", fraction) for kind, fraction in fractions.items())
        logger.info(f"Augmenting with {flags}, and a lexicon of {len(lexicon):,} words.")
    editor = PairEditor(lexicon, metadata.get_language_codes(), metadata.text_statistics.source_tags)
    return Augmenter(metadata.vocabularies, editor, fractions, typo_fraction=cfg.source_typos, seed=cfg.seed)
