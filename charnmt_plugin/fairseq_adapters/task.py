"""Registers --task bpe_truncation: translation at the first N merges of a data-bin."""

import argparse
import logging
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import numpy as np
from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.data import encoders
from fairseq.data.iterators import EpochBatchIterator
from fairseq.tasks import FairseqTask, register_task
from fairseq.tasks.translation import TranslationTask
from omegaconf import DictConfig
from torch import Tensor

from charnmt_bridge import TASK, interactive, train_step, training_patches
from charnmt_bridge.hub_interface import patch_hub_interface
from charnmt_plugin.checkpoints.format import Checkpoint, write_state
from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.checkpoints.parent import ParentCheckpoint
from charnmt_plugin.data.augmentation.augmenter import Augmenter
from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.data.external_tokenizer import ExternalTokenizerConfig
from charnmt_plugin.decoding.ensembles import validate_ensemble
from charnmt_plugin.errors import InputError
from charnmt_plugin.evaluation.bleu import MAX_SAMPLE_LINES, build_bleu
from charnmt_plugin.fairseq_adapters import scorer
from charnmt_plugin.fairseq_adapters.augmentation import build_augmenter
from charnmt_plugin.fairseq_adapters.config import (
    UNSET_MAX_LEN,
    BpeTruncationConfig,
    parse_eval_bleu_arguments,
    validate_task_config,
)
from charnmt_plugin.fairseq_adapters.datasets import (
    ConcatMonolingualDataset,
    EvaluationDataset,
    Sample,
    TrainingDataset,
    mask_batch_rows,
)
from charnmt_plugin.fairseq_adapters.dictionary import BpeAdapter, VocabularyDictionary
from charnmt_plugin.fairseq_adapters.model import MODEL_NAME, CharTransformer, resolve_fairseq_model_config
from charnmt_plugin.fairseq_adapters.resume import (
    add_checkpoint_suffix,
    load_resume_checkpoint,
    validate_resumed_model_config,
)
from charnmt_plugin.fairseq_adapters.training_statistics import measure_training_data
from charnmt_plugin.fileio.text_reader import batch_lines, read_input_lines
from charnmt_plugin.models.config import ARCHITECTURES, ModelConfig
from charnmt_plugin.models.factory import build_model_for_vocabularies
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import Seq2SeqModel
from charnmt_plugin.training import fused_updates
from charnmt_plugin.training.malloc_tuning import tune_malloc

if TYPE_CHECKING:
    from charnmt_plugin.fairseq_adapters.generator import Generator

logger = logging.getLogger(__name__)


@register_task(TASK, dataclass=BpeTruncationConfig)
class BpeTruncationTask(TranslationTask):
    """Opens the data-bin lazily, because a checkpoint stores its own vocabularies and can run without one."""

    cfg: BpeTruncationConfig
    _is_training = False
    _has_measured_training_data = False
    _augmenter: Augmenter | None = None
    _interactive_batch: interactive.InteractiveBatch | None = None

    def __init__(self, cfg: BpeTruncationConfig) -> None:
        FairseqTask.__init__(self, cfg)
        validate_task_config(cfg)
        cfg.eval_bleu_remove_bpe = "text"  # Any value makes `VocabularyDictionary.string` detokenize.
        warnings.filterwarnings("ignore", "'pin_memory' argument")  # fairseq requests it on CPUs too.
        warnings.filterwarnings("ignore", "`torch.cuda.amp", FutureWarning)
        interactive.patch_interactive_input(self._read_interactive_buffers, self._set_interactive_batch)
        if cfg.model_paths:
            self._load_checkpoint_metadata(
                [add_checkpoint_suffix(path, cfg) for path in utils.split_paths(cfg.model_paths)]
            )

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        # With --bpe subword_nmt, fairseq adds --bpe-codes too, and skips it if it is there already.
        super().add_args(parser)
        parser.set_defaults(scoring=scorer.NAME, sacrebleu=True, max_len_b=UNSET_MAX_LEN)
        parser.set_defaults(num_workers=0)  # Passing a batch between processes takes longer than collating it.
        if parser.get_default("buffer_size") is not None:  # fairseq-interactive: one batch per buffer.
            parser.set_defaults(max_tokens=12_000)

    @classmethod
    def setup_task(cls, cfg: BpeTruncationConfig, **_: object) -> "BpeTruncationTask":
        return cls(cfg)

    # Vocabulary

    @cached_property
    def metadata(self) -> CheckpointMetadata:
        data_bin = DataBin(self._get_data_paths()[0], self.cfg.source_lang, self.cfg.target_lang)
        tokenizers = data_bin.build_tokenizers(ExternalTokenizerConfig.from_args(self.cfg))
        pair = data_bin.build_vocabulary_pair(tokenizers, self._get_requested_merges())
        logger.info(f"{pair}: {len(pair.source):,} source and {len(pair.target):,} target tokens.")
        return CheckpointMetadata(pair)

    @cached_property
    def src_dict(self) -> VocabularyDictionary:
        return VocabularyDictionary(self.metadata.vocabularies.source)

    @cached_property
    def tgt_dict(self) -> VocabularyDictionary:
        return VocabularyDictionary(self.metadata.vocabularies.target)

    def build_bpe(self, args: object) -> BpeAdapter | None:
        return None if self.cfg.post_process else BpeAdapter(self.metadata.vocabularies.target)

    def build_tokenizer(self, args: object) -> object:
        return None if self.metadata.vocabularies.source.tokenizer.uses_moses else super().build_tokenizer(args)

    def _get_requested_merges(self) -> list[int | None]:
        return [
            self.cfg.merges if merges is None else merges for merges in (self.cfg.source_merges, self.cfg.target_merges)
        ]

    def _load_checkpoint_metadata(self, paths: list[str]) -> None:
        """Take the metadata from the first of `paths`, and validate the other checkpoints and the flags against it."""
        self.metadata, *other_metadata = (Checkpoint.read(path).metadata for path in paths)
        pair = self.metadata.vocabularies
        scorer.DetokenizedBleu.language = pair.target_lang
        validate_ensemble([pair, *(metadata.vocabularies for metadata in other_metadata)], paths)
        requested_values = [self.cfg.source_lang, self.cfg.target_lang, *self._get_requested_merges()]
        stored_values = [pair.source_lang, pair.target_lang, pair.source.merges, pair.target.merges]
        if any(value not in (None, stored) for value, stored in zip(requested_values, stored_values, strict=True)):
            raise InputError(
                f"{paths[0]} is {pair}, which does not match the flags. "
                "Remove --merges, -s and -t; they are read from the checkpoint."
            )

    def state_dict(self) -> dict[str, dict[str, object]]:
        self.metadata.patience = {
            name: float(value) for name, value in training_patches.get_early_stopping_state().items()
        }
        return self.metadata.get_state()

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        if "metadata" not in vars(self):
            self.metadata = CheckpointMetadata.from_state(state_dict, "The checkpoint")
        elif (
            not self.cfg.model_paths
            and CheckpointMetadata.from_state(state_dict, "A checkpoint").vocabularies != self.metadata.vocabularies
        ):
            raise InputError("The checkpoints have different vocabularies. An ensemble needs identical ones.")

    # Data

    def _get_data_paths(self) -> list[str]:
        return utils.split_paths(self.cfg.data)

    def max_positions(self) -> None:
        return None  # The datasets apply the limits, in characters.

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **_: object) -> None:
        paths = self._get_data_paths()
        if not (split == self.cfg.train_subset and self._is_training):
            self.datasets[split] = self._load_pairs(EvaluationDataset, paths[0], split, combine)
            return
        path = paths[(epoch - 1) % len(paths)]
        shard = self._load_training_shard(path, combine)
        if not self._has_measured_training_data:
            shards = (
                shard if shard_path == path else self._load_training_shard(shard_path, combine) for shard_path in paths
            )
            statistics = measure_training_data(shards, self.metadata.vocabularies, self.metadata.get_language_codes())
            self.metadata.lengths, self.metadata.text_statistics, sample = statistics
            self._augmenter = build_augmenter(self.cfg, self.metadata, sample)
            self._has_measured_training_data = True
        shard[0].augmenter = self._augmenter
        self.datasets[split] = shard[0]

    def _load_training_shard(self, path: str, combine: bool) -> tuple[TrainingDataset, np.ndarray]:
        """Return the training set of the data-bin at `path`, and the mask of its usable pairs."""
        dataset = self._load_pairs(TrainingDataset, path, self.cfg.train_subset, combine)
        return dataset, dataset.filter_pairs((self.cfg.max_source_positions, self.cfg.max_target_positions))

    def _load_pairs[T: (TrainingDataset, EvaluationDataset)](
        self, dataset_class: type[T], path: str, split: str, combine: bool
    ) -> T:
        pair = self.metadata.vocabularies
        data_bin = DataBin(path, pair.source_lang, pair.target_lang)
        sides: list = []  # The dataset, sizes and dictionary of the source, then those of the target.
        for language, dictionary in ((pair.source_lang, self.src_dict), (pair.target_lang, self.tgt_dict)):
            if data_bin.read_tokens(language) != dictionary.vocabulary.tokenizer.data_bin_tokens:
                raise InputError(
                    f"The model and {data_bin.path} have different vocabularies. Use the data-bin that "
                    "the model was trained on, one from `charnmt prepare --vocabulary-from MODEL`, "
                    "or `charnmt translate` for raw text."
                )
            if sides and not self._is_training and data_bin.find_split(split, language) is None:
                sides += [None, None, dictionary]  # Sources without references.
                continue
            upsample = self.cfg.upsample_primary
            side = ConcatMonolingualDataset(
                data_bin, split, language, dictionary.vocabulary, combine=combine, upsample=upsample
            )
            if sides and len(side) != len(sides[0]):
                raise InputError(
                    f"'{split}' in {data_bin.path} has {len(sides[0]):,} {pair.source_lang} lines but "
                    f"{len(side):,} {language} lines. Prepare it again from parallel files."
                )
            sides += [side, side.sizes, dictionary]
        padding_options = {
            "left_pad_source": self.cfg.left_pad_source,
            "pad_to_multiple": self.cfg.required_seq_len_multiple,
        }
        return dataset_class(*sides, shuffle=dataset_class is TrainingDataset, **padding_options)

    def get_batch_iterator(self, *args: object, **kwargs: object) -> EpochBatchIterator:
        iterator = super().get_batch_iterator(*args, **kwargs)
        if self._augmenter:
            iterator.reuse_dataloader = False  # Persistent workers would not receive `set_epoch`.
        return iterator

    def build_dataset_for_inference(
        self, src_tokens: list[Tensor], src_lengths: list[int], constraints: Tensor | None = None
    ) -> EvaluationDataset:
        return EvaluationDataset(
            src_tokens, src_lengths, self.src_dict, tgt_dict=self.tgt_dict, constraints=constraints
        )

    # Model

    def build_model(self, cfg: DictConfig, from_checkpoint: bool = False) -> CharTransformer:
        if getattr(cfg, "_name", None) not in (MODEL_NAME, *ARCHITECTURES):
            raise InputError(f"--task {TASK} needs one of these as --arch: {', '.join(ARCHITECTURES)}.")
        self._is_training = not from_checkpoint
        if from_checkpoint:
            return CharTransformer(self._build_seq2seq_model(ModelConfig.from_options(cfg)))
        training_patches.patch_atomic_checkpoint_save(write_state)
        train_step.patch_parameter_updates(
            fused_updates.multiply_grads, fused_updates.clip_grad_norm, fused_updates.step_adam
        )
        train_step.patch_train_step()
        tune_malloc()
        model = CharTransformer(self._build_model_for_training(cfg))
        self.begin_valid_epoch(0, model)  # Validates --eval-bleu-args before the first epoch.
        return model

    def _build_seq2seq_model(self, config: ModelConfig) -> Seq2SeqModel:
        precision = cast(Precision, str(self.cfg.precision))  # fairseq stores the choice as an enum member.
        return build_model_for_vocabularies(self.metadata.vocabularies, config, precision)

    def _build_model_for_training(self, cfg: DictConfig) -> Seq2SeqModel:
        """Build the model, initialized from the parent unless fairseq is about to restore a checkpoint."""
        pair, parent_path = self.metadata.vocabularies, self.cfg.finetune_from_parent
        restored = load_resume_checkpoint(self.cfg, pair)
        parent = ParentCheckpoint(parent_path, pair) if parent_path and not restored else None
        # A child inherits the parent's config.
        ancestor = restored if restored and restored.metadata.lineage else parent
        config = resolve_fairseq_model_config(
            cfg, can_tie=pair.is_nested, parent=ancestor.config if ancestor else None, target_merges=pair.target.merges
        )
        model, cfg.has_own_vocabulary = self._build_seq2seq_model(config), True
        if restored:
            validate_resumed_model_config(restored.config, config)
            self.metadata.lineage = restored.metadata.lineage
        elif parent:
            parent.initialize_model(model)
            self.metadata.lineage = parent.lineage
        return model

    # fairseq-interactive

    def _read_interactive_buffers(self, path: str, buffer_size: int) -> Iterator[list[str]]:
        return (batch.lines for batch in batch_lines(read_input_lines(path), raw=self.cfg.raw, max_lines=buffer_size))

    def _set_interactive_batch(self, batch: interactive.InteractiveBatch) -> None:
        self._interactive_batch = batch

    def inference_step(
        self, generator: "Generator", models: list[CharTransformer], sample: Sample, *args: object, **kwargs: object
    ) -> object:
        sample = {**sample, interactive.INTERACTIVE_BATCH_KEY: self._interactive_batch}
        return super().inference_step(generator, models, sample, *args, **kwargs)

    # Validation and search

    def build_generator(
        self, models: list[CharTransformer], args: DictConfig | argparse.Namespace, **extras: object
    ) -> "Generator":
        # Imported lazily: Numba takes 60 MB, and training may never need it.
        from charnmt_plugin.fairseq_adapters.generator import Generator

        options = args if isinstance(args, Mapping) else vars(args)
        settings = {"prune_margin": self.cfg.prune_margin, "raw": self.cfg.raw, **options, **extras}
        return Generator(models, settings, self.metadata, partial(super().build_generator, models, args, **extras))

    def begin_valid_epoch(self, epoch: int, model: CharTransformer) -> None:
        """Rebuild --eval-bleu's generator, whose backend holds a copy of the previous weights."""
        if not self.cfg.eval_bleu:
            return
        search_args, detokenizer_args = parse_eval_bleu_arguments(self.cfg)
        detokenizer_args.tokenizer = self.cfg.eval_bleu_detok
        self.tokenizer = detokenizer = encoders.build_tokenizer(detokenizer_args)
        bleu = build_bleu(self.metadata.vocabularies.target_lang, [self._get_sample_references()])
        if bleu.tokenizer_signature != "13a":  # The only one that fairseq supports.
            self.tokenizer = SimpleNamespace(decode=lambda line: bleu.tokenizer(detokenizer.decode(line)))
            self.cfg.eval_tokenized_bleu = True
        self.sequence_generator = self.build_generator([model], search_args)

    def _get_sample_references(self) -> list[str]:
        """Return the first references of each loaded held-out split, whose script can decide BLEU's tokenizer."""
        sides = [dataset.tgt for dataset in self.datasets.values() if isinstance(dataset, EvaluationDataset)]
        lines = (side[index] for side in sides for index in range(min(len(side or ()), MAX_SAMPLE_LINES)))
        return [self.metadata.vocabularies.target.decode(line.tolist()) for line in lines]

    def valid_step(self, sample: Sample, model: CharTransformer, criterion: FairseqCriterion) -> object:
        if "sequence_generator" not in vars(self):  # fairseq-validate begins no epoch.
            self.begin_valid_epoch(0, model)
        # An over-long line counts for BLEU but not for the loss.
        rows = self._find_over_long_rows(sample)
        masked_sample = mask_batch_rows(sample, rows) if rows else sample
        return super().valid_step(sample, model, lambda model, _: criterion(model, masked_sample))

    def _find_over_long_rows(self, sample: Sample) -> list[int]:
        pair = self.metadata.vocabularies
        sides = zip((sample["net_input"]["src_tokens"], sample["target"]), (pair.source, pair.target), strict=True)
        source, target = (side.character_counts[tokens.cpu().numpy()].sum(1) - 1 for tokens, side in sides)
        return (
            ((source > self.cfg.max_source_positions) | (target > self.cfg.max_target_positions)).nonzero()[0].tolist()
        )


patch_hub_interface(BpeTruncationTask, UNSET_MAX_LEN)
