"""The Python API, which translates and scores raw text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from operator import attrgetter
from os import PathLike

import numpy as np

from charnmt_plugin.checkpoints.stored_model import StoredModel, read_numpy_checkpoint
from charnmt_plugin.decoding.batch_decoder import BatchDecoder
from charnmt_plugin.decoding.document_rules import DocumentRules, SegmentedLines
from charnmt_plugin.decoding.ensembles import validate_ensemble
from charnmt_plugin.decoding.long_inputs import search_in_segments
from charnmt_plugin.decoding.translations import Translation, decode_hypotheses, join_segment_hypotheses
from charnmt_plugin.decoding.truncation_warning import warn_about_truncation
from charnmt_plugin.devices import select_device
from charnmt_plugin.errors import InputError, report_missing_torch
from charnmt_plugin.fileio.idle_detection import IdleMarker, mark_idle_input
from charnmt_plugin.fileio.text_reader import batch_lines, normalize_line
from charnmt_plugin.models.precision import PRECISIONS, Precision
from charnmt_plugin.search.hypothesis import Hypothesis, SearchFunction
from charnmt_plugin.search.options import SearchOptions, build_sampling_options

_CHUNK_CHARACTERS = {"cpu": 200_000, "cuda": 2_000_000}  # The lines of a chunk are sorted by length together.


class Translator:
    """A loaded model or ensemble. `charnmt_plugin.load` returns one, and threads can share it.

    Attributes:
        source_lang: The source language's code.
        target_lang: The target language's code.
        merges: The source's and the target's BPE merge counts. 0 means characters.
        backend_name: `"eager"`, `"cpu_int8"` or `"cuda_graph"`.
        parameters: The number of parameters, summed over an ensemble.
    """

    @report_missing_torch()
    def __init__(
        self,
        model: str | PathLike[str] | Sequence[str | PathLike[str]],
        *,
        device: str | None = None,
        precision: Precision = "auto",
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"The precision {precision!r} is not one of {', '.join(PRECISIONS)}. Pass one of them.")
        if not (paths := [model] if isinstance(model, str | PathLike) else list(model)):
            raise InputError("The list of models is empty. Pass at least one checkpoint.")
        self._device = select_device(device)
        checkpoints = [read_numpy_checkpoint(path) for path in paths]
        validate_ensemble([checkpoint.metadata.vocabularies for checkpoint in checkpoints], paths)
        self._metadata = checkpoints[0].metadata
        self._vocabularies = vocabularies = self._metadata.vocabularies
        self._models = [StoredModel(checkpoint, precision, self._device) for checkpoint in checkpoints]
        self._decoder = BatchDecoder(self._models, vocabularies, self._metadata.lengths)
        self.source_lang, self.target_lang = vocabularies.source_lang, vocabularies.target_lang
        self.merges = vocabularies.source.merges, vocabularies.target.merges
        self.backend_name = self._decoder.backend_class.name
        self.parameters = sum(checkpoint.parameter_count for checkpoint in checkpoints)

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int = SearchOptions.beam,
        lenpen: float = SearchOptions.lenpen,
        prune_margin: float | None = None,
        unkpen: float = SearchOptions.unkpen,
        temperature: float = SearchOptions.temperature,
        min_len: int = SearchOptions.min_len,
        max_len_a: float = SearchOptions.max_len_a,
        max_len_b: int | None = None,
        sampling: bool = False,
        sampling_topk: int | None = None,
        sampling_topp: float | None = None,
        seed: int = 1,
        raw: bool = False,
    ) -> list[str]:
        """Return one translation for each line, in order.

        Args:
            lines: The source lines.
            beam: The beam size. 1 is greedy search.
            lenpen: The length penalty: scores are divided by length ** lenpen.
            prune_margin: Drop hypotheses this many nats behind the best. 0 disables pruning. The default is 2 for
                character output and 3 for subwords.
            unkpen: A penalty, in nats, for each `<unk>`.
            temperature: The logits are divided by this.
            min_len: The minimum output length, in tokens.
            max_len_a: With `max_len_b`, sets the maximum output length to a × source tokens + b tokens.
            max_len_b: See `max_len_a`. With neither, the limit depends on the source and the training data.
            sampling: Sample from the model instead of searching, for example for back-translation.
            sampling_topk: Sample only from the k most probable tokens.
            sampling_topp: Sample only from the most probable tokens whose probabilities add up to p.
            seed: The seed for sampling. The same lines and seed give the same samples.
            raw: Disable the document rules: sentence splitting, copying, recasing and space normalization.
        """
        sampling_options = build_sampling_options(sampling, sampling_topk, sampling_topp, seed)
        options = SearchOptions(
            beam, 1, lenpen, unkpen, temperature, min_len, max_len_a, max_len_b, prune_margin, sampling_options
        )
        return [translations[0].text for _, translations in self.stream_results(lines, options, raw=raw)]

    def translate_nbest(
        self,
        lines: Iterable[str],
        *,
        nbest: int,
        beam: int = SearchOptions.beam,
        lenpen: float = SearchOptions.lenpen,
        prune_margin: float | None = None,
        unkpen: float = SearchOptions.unkpen,
        temperature: float = SearchOptions.temperature,
        min_len: int = SearchOptions.min_len,
        max_len_a: float = SearchOptions.max_len_a,
        max_len_b: int | None = None,
        sampling: bool = False,
        sampling_topk: int | None = None,
        sampling_topp: float | None = None,
        seed: int = 1,
        raw: bool = False,
    ) -> list[list[Translation]]:
        """Return up to `nbest` scored translations for each line, best first. A blank or copied line has one.

        `nbest` must not exceed `beam`, except with `sampling`, where it is the number of independent samples. Above 1,
        it disables pruning. If a line has several sentences, its n-th entry joins the n-th best translation of each.
        The other arguments are those of `translate`.
        """
        sampling_options = build_sampling_options(sampling, sampling_topk, sampling_topp, seed)
        options = SearchOptions(
            beam, nbest, lenpen, unkpen, temperature, min_len, max_len_a, max_len_b, prune_margin, sampling_options
        )
        return [translations for _, translations in self.stream_results(lines, options, raw=raw)]

    def stream(
        self,
        lines: Iterable[str],
        *,
        beam: int = SearchOptions.beam,
        lenpen: float = SearchOptions.lenpen,
        prune_margin: float | None = None,
        unkpen: float = SearchOptions.unkpen,
        temperature: float = SearchOptions.temperature,
        min_len: int = SearchOptions.min_len,
        max_len_a: float = SearchOptions.max_len_a,
        max_len_b: int | None = None,
        sampling: bool = False,
        sampling_topk: int | None = None,
        sampling_topp: float | None = None,
        seed: int = 1,
        raw: bool = False,
    ) -> Iterator[str]:
        """Yield the results of `translate` while holding only a few thousand lines in memory.

        If `lines` is a text file on a pipe or terminal, the lines so far are translated whenever its writer pauses.
        """
        sampling_options = build_sampling_options(sampling, sampling_topk, sampling_topp, seed)
        options = SearchOptions(
            beam, 1, lenpen, unkpen, temperature, min_len, max_len_a, max_len_b, prune_margin, sampling_options
        )
        return (translations[0].text for _, translations in self.stream_results(lines, options, raw=raw))

    @report_missing_torch()
    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """Return the mean token log-probability, in nats, of each (source, translation) pair's translation."""
        from charnmt_plugin.decoding.scoring import compute_forced_scores  # It imports torch.

        lines = [(normalize_line(source), normalize_line(target)) for source, target in pairs]
        sources = self._vocabularies.source.encode([source for source, _ in lines])
        targets = self._vocabularies.target.encode([target for _, target in lines])
        return compute_forced_scores([model.get_module() for model in self._models], sources, targets)

    def stream_results(
        self, lines: Iterable[str | IdleMarker], options: SearchOptions, *, raw: bool
    ) -> Iterator[tuple[str, list[Translation]]]:
        """Yield each normalized line with its n-best list. The CLI calls this method; it is not public API."""
        if isinstance(lines, str):
            raise TypeError("`lines` must be a list of lines, not one string. Call translate([line]).")
        options.validate_nbest()
        source_count = 0

        def search_sources(sources: list[np.ndarray]) -> list[list[Hypothesis]]:
            nonlocal source_count
            source_count += len(sources)
            return self._decoder.decode(sources, options, first_index=source_count - len(sources))

        translate_chunk = self._translate_raw if raw else self._translate_document
        max_characters = _CHUNK_CHARACTERS.get(self._device.partition(":")[0], _CHUNK_CHARACTERS["cpu"])
        for chunk in batch_lines(mark_idle_input(lines), raw=raw, max_characters=max_characters):
            results = translate_chunk(chunk.lines, search_sources, options.lenpen)
            if options.sampling_options:
                results = [sorted(samples, key=attrgetter("score"), reverse=True) for samples in results]
            warn_about_truncation(count(chunk.first_line_number), (best.is_truncated for best, *_ in results))
            yield from zip(chunk.lines, results, strict=True)

    @cached_property
    def _document_rules(self) -> DocumentRules:
        metadata = self._metadata
        return DocumentRules(metadata.text_statistics, metadata.lengths, metadata.get_language_codes())

    def _translate_document(self, lines: list[str], search: SearchFunction, lenpen: float) -> list[list[Translation]]:
        rules, target = self._document_rules, self._vocabularies.target
        segmented = SegmentedLines(lines, rules)
        results_by_line = segmented.group_by_line(search(self._vocabularies.source.encode(segmented.sources)))
        return [
            join_segment_hypotheses(segmented.segments[index], results, rules, target, lenpen)
            if index in segmented.segments
            else decode_hypotheses(results[0], target)
            for index, results in enumerate(results_by_line)
        ]

    def _translate_raw(self, lines: list[str], search: SearchFunction, lenpen: float) -> list[list[Translation]]:
        source, target = self._vocabularies.source, self._vocabularies.target
        results = search_in_segments(search, source.encode(lines), source, self._metadata.lengths, lenpen)
        return [decode_hypotheses(hypotheses, target) for hypotheses in results]
