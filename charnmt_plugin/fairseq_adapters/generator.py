"""An adapter from charnmt's search to fairseq's generator interface. Unsupported options use upstream's generator."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from charnmt_bridge.interactive import INTERACTIVE_BATCH_KEY, InteractiveBatch
from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.decoding.batch_decoder import BatchDecoder
from charnmt_plugin.decoding.document_rules import DocumentRules, Segment, SegmentedLines
from charnmt_plugin.decoding.long_inputs import concatenate_hypotheses, search_in_segments
from charnmt_plugin.decoding.scoring import MAX_UNSPLIT_TOKENS
from charnmt_plugin.decoding.translations import join_segment_hypotheses
from charnmt_plugin.decoding.truncation_warning import warn_about_truncation
from charnmt_plugin.errors import InputError
from charnmt_plugin.fairseq_adapters.config import UNSET_MAX_LEN
from charnmt_plugin.fairseq_adapters.datasets import Sample
from charnmt_plugin.fairseq_adapters.dictionary import attach_text
from charnmt_plugin.fairseq_adapters.model import CharTransformer
from charnmt_plugin.fairseq_adapters.upstream_generator import FairseqHypothesis, UpstreamGenerator
from charnmt_plugin.models.packing import pad_batch
from charnmt_plugin.search.hypothesis import Hypothesis, make_empty_hypothesis
from charnmt_plugin.search.options import SearchOptions
from charnmt_plugin.tokenization.tokenizer import EOS, PAD
from charnmt_plugin.tokenization.vocabulary import Vocabulary

# Options that only upstream's generator supports, with the value that disables each.
_UPSTREAM_ONLY_OPTIONS = {
    "diverse_beam_groups": -1,
    "diversity_rate": -1,
    "lm_path": None,
    "match_source_len": False,
    "no_repeat_ngram_size": 0,
    "retain_dropout": False,
    "sampling": False,
    "sampling_topk": -1,
    "sampling_topp": -1,
}
# These options refer to positions in the whole line, so it cannot be split into segments.
_WHOLE_LINE_OPTIONS = ("constraints", "prefix_allowed_tokens_fn", "print_alignment", "score_reference", "seq_gen_cls")

Results = list[list[FairseqHypothesis]]


class Generator:
    eos = EOS
    symbols_to_strip_from_output = frozenset({EOS})

    def __init__(
        self,
        models: list[CharTransformer],
        settings: dict[str, Any],
        metadata: CheckpointMetadata,
        build_upstream_generator: Callable[..., SequenceGenerator],
    ) -> None:
        options = {option.name: settings[option.name] for option in fields(SearchOptions) if option.name in settings}
        if options.get("max_len_b") == UNSET_MAX_LEN:
            del options["max_len_b"]
        if settings.get("unnormalized"):
            options["lenpen"] = 0.0
        self._options = SearchOptions(**options)
        self._device = models[0].network.device
        self._metadata = metadata
        self._is_raw = bool(settings.get("raw"))
        self._batch_decoder = BatchDecoder([model.network for model in models], metadata.vocabularies, metadata.lengths)
        self._upstream_generator = UpstreamGenerator(
            build_upstream_generator,
            models,
            settings,
            metadata.vocabularies.target,
            has_explicit_max_length=self._options.has_explicit_max_length,
        )
        self._needs_upstream_generator = any(
            settings.get(name, default) != default for name, default in _UPSTREAM_ONLY_OPTIONS.items()
        )
        self._needs_whole_lines = any(settings.get(name) for name in _WHOLE_LINE_OPTIONS)
        self._scores_references = bool(settings.get("score_reference"))

    def generate(self, models: list[CharTransformer], sample: Sample, **extras: Tensor | None) -> Results:
        """Return the n-best list of each source in `sample`. `extras` has `prefix_tokens` and `constraints`."""
        sources = [row[row != PAD] for row in sample["net_input"]["src_tokens"].cpu().numpy()]
        batch: InteractiveBatch | None = sample.get(INTERACTIVE_BATCH_KEY)
        if self._needs_whole_lines or any(extra is not None for extra in extras.values()):
            results = self._generate_whole_lines(sample, sources, **extras)
        else:
            if batch and not self._is_raw:
                hypotheses = self._translate_document(batch)
            else:
                vocabulary, lengths = self._metadata.vocabularies.source, self._metadata.lengths
                hypotheses = search_in_segments(self._search, sources, vocabulary, lengths, self._options.lenpen)
            results = [[_convert_to_fairseq(hypothesis) for hypothesis in line] for line in hypotheses]
        is_truncated = [bool(line) and line[0].get("is_truncated", False) for line in results]
        if batch:
            warn_about_truncation(batch.line_numbers, is_truncated)
        else:
            sample_ids = sample["id"].tolist() if "id" in sample else range(len(sources))
            warn_about_truncation(sample_ids, is_truncated, "sample ID")
        return results

    def _search(self, sources: list[np.ndarray]) -> list[list[Hypothesis]]:
        if self._needs_upstream_generator:
            return self._batch_decoder.decode_with(self._search_with_fairseq, sources, self._options)
        return self._batch_decoder.decode(sources, self._options)

    @cached_property
    def _document_rules(self) -> DocumentRules:
        return DocumentRules(
            self._metadata.text_statistics, self._metadata.lengths, self._metadata.get_language_codes()
        )

    def _translate_document(self, batch: InteractiveBatch) -> list[list[Hypothesis]]:
        segmented = SegmentedLines(batch.lines, self._document_rules)
        sources = self._metadata.vocabularies.source.encode(list(map(batch.tokenize, segmented.sources)))
        return [
            self._join_segments(segmented.segments[index], results) if index in segmented.segments else results[0]
            for index, results in enumerate(segmented.group_by_line(self._search(sources)))
        ]

    def _join_segments(self, segments: list[Segment], results: list[list[Hypothesis]]) -> list[Hypothesis]:
        """Build a line's n-best list from `results`, which has one list for each segment that is not copied.

        Copied text has tokens with a log-probability of 0, and does not count towards the hypothesis's score.
        """
        vocabulary, lenpen = self._metadata.vocabularies.target, self._options.lenpen
        translations = join_segment_hypotheses(segments, results, self._document_rules, vocabulary, lenpen)
        remaining_results = iter(results)
        parts = [
            [_make_copy_hypothesis(segment.text, vocabulary)] * len(translations)
            if segment.is_copied
            else next(remaining_results)
            for segment in segments
        ]
        return [
            replace(concatenated, tokens=attach_text(concatenated.tokens, translation.text), score=translation.score)
            for concatenated, translation in zip(concatenate_hypotheses(parts, lenpen), translations, strict=True)
        ]

    def _generate_whole_lines(self, sample: Sample, sources: list[np.ndarray], **extras: Tensor | None) -> Results:
        if (max_length := max(map(len, sources))) > MAX_UNSPLIT_TOKENS:
            raise InputError(
                f"A line has {max_length:,} tokens. Constraints, prefixes, alignments and reference scores "
                f"take at most {MAX_UNSPLIT_TOKENS:,}. Put one sentence on each line."
            )
        results = self._generate_with_fairseq(sample, sources, **extras)
        is_blank = (len(source) == 1 and not self._scores_references for source in sources)
        return [
            [_convert_to_fairseq(make_empty_hypothesis())] if is_empty else line
            for is_empty, line in zip(is_blank, results, strict=True)
        ]

    def _generate_with_fairseq(self, sample: Sample, sources: list[np.ndarray], **extras: Tensor | None) -> Results:
        max_lengths = self._batch_decoder.get_max_output_lengths(sources, self._options)
        return self._upstream_generator.generate(sample, max_lengths, **extras)

    def _search_with_fairseq(self, sources: list[np.ndarray]) -> list[list[Hypothesis]]:
        src_tokens = pad_batch(sources).to(self._device)
        sample = {"net_input": {"src_tokens": src_tokens, "src_lengths": (src_tokens != PAD).sum(1)}}
        results = self._generate_with_fairseq(sample, sources)
        return [[_convert_from_fairseq(hypothesis) for hypothesis in line] for line in results]


def _make_copy_hypothesis(text: str, vocabulary: Vocabulary) -> Hypothesis:
    (tokens,) = vocabulary.encode([text])
    return Hypothesis(tokens, np.zeros(len(tokens), np.float32), 0.0)


def _convert_to_fairseq(hypothesis: Hypothesis) -> FairseqHypothesis:
    return {
        "tokens": torch.from_numpy(hypothesis.tokens),
        "score": torch.tensor(hypothesis.score),
        "positional_scores": torch.from_numpy(hypothesis.token_scores),
        "attention": torch.empty(0),
        "alignment": torch.empty(0),
        "is_truncated": hypothesis.is_truncated,
    }


def _convert_from_fairseq(hypothesis: FairseqHypothesis) -> Hypothesis:
    tokens, scores = hypothesis["tokens"].cpu().numpy(), hypothesis["positional_scores"].cpu().numpy()
    return Hypothesis(tokens, scores, float(hypothesis["score"]), hypothesis["is_truncated"])
