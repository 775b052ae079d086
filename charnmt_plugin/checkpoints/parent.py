"""Finetuning as in Libovický and Fraser (2020): a child model is initialized from a parent with more merges."""

import logging
import os
import unicodedata
from collections import defaultdict

import torch
from torch import Tensor

from charnmt_bridge import is_charnmt_checkpoint
from charnmt_plugin.checkpoints.format import Checkpoint, CheckpointState, get_update_count, read_state
from charnmt_plugin.checkpoints.metadata import LineageEntry
from charnmt_plugin.checkpoints.upstream import convert_upstream_checkpoint
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.seq2seq import Seq2SeqModel
from charnmt_plugin.tokenization.tokenizer import is_reserved
from charnmt_plugin.tokenization.vocabulary import Vocabulary, VocabularyPair

logger = logging.getLogger(__name__)

_OUTPUT_PROJECTION_KEY = "decoder.output_projection.weight"
_TIED_INPUT_FRACTION = 0.25  # At 0.75, five new characters still cost 0.2 BLEU on Multi30k's validation set.


def build_lineage_entry(path: str, state: CheckpointState, pair: VocabularyPair) -> LineageEntry:
    """Describe the checkpoint at `path` for the lineage of a model that derives from it."""
    return {
        "checkpoint": os.path.normpath(path),
        "updates": get_update_count(state),
        "source_merges": pair.source.merges,
        "target_merges": pair.target.merges,
    }


class ParentCheckpoint:
    """The charnmt or upstream checkpoint that --finetune-from-parent names."""

    def __init__(self, path: str, child_pair: VocabularyPair) -> None:
        self._path = path
        self._child_pair = child_pair
        state = read_state(path)
        if is_charnmt_checkpoint(state):
            self._checkpoint = Checkpoint.from_state(state, path)
        else:
            self._checkpoint = convert_upstream_checkpoint(state, path, child_pair)
        self.config = self._checkpoint.config
        metadata = self._checkpoint.metadata
        parent_tokenizer, child_tokenizer = metadata.vocabularies.source.tokenizer, child_pair.source.tokenizer
        if parent_tokenizer.uses_moses and child_tokenizer.is_external and not child_tokenizer.uses_moses:
            raise InputError(f"{path} tokenizes with Moses, so its child must too. Pass --tokenizer moses, -s and -t.")
        self.lineage = [*metadata.lineage, build_lineage_entry(path, state, metadata.vocabularies)]

    @torch.no_grad()
    def initialize_model(self, model: Seq2SeqModel) -> None:
        """Copy every tensor that `model` shares with the parent. Embedding rows are matched by token."""
        parent_pair, child_pair = self._checkpoint.metadata.vocabularies, self._child_pair
        logger.info(f"Finetuning {self._path}, {parent_pair}, to {child_pair}.")
        _warn_about_different_merges(self._path, parent_pair, child_pair)
        parent_weights, child_weights = self._checkpoint.weights, model.state_dict()
        shared_keys = [key for key in child_weights if key in parent_weights]
        for key in shared_keys:
            if key.endswith(("embed_tokens.weight", "output_projection.weight")):
                parent, child = (
                    pair.source if key.startswith("encoder") else pair.target for pair in (parent_pair, child_pair)
                )
                _copy_embedding_rows(key, parent_weights[key], child_weights[key], parent, child)
            else:
                child_weights[key].copy_(parent_weights[key])
        _suppress_new_tokens(
            parent_weights[_OUTPUT_PROJECTION_KEY],
            child_weights[_OUTPUT_PROJECTION_KEY],
            parent_pair.target,
            child_pair.target,
            is_tied=model.config.share_decoder_input_output_embed,
        )
        new_parameter_count = sum(weight.numel() for key, weight in child_weights.items() if key not in parent_weights)
        note = f" {new_parameter_count:,} parameters are new." if new_parameter_count else ""
        logger.info(f"Copied {len(shared_keys)} tensors.{note}")


def _warn_about_different_merges(path: str, parent_pair: VocabularyPair, child_pair: VocabularyPair) -> None:
    """Warn if a subword child replaces its parent's tokens. Keeping a prefix of the same merges is the usual case."""
    for parent, child in ((parent_pair.target, child_pair.target), (parent_pair.source, child_pair.source)):
        parent_tokens, child_tokens = (set(side.tokenizer.list_tokens(side.merges)) for side in (parent, child))
        dropped_tokens = parent_tokens - child_tokens - set(parent.tokenizer.list_tokens(0))
        new_tokens = child_tokens - parent_tokens - set(child.tokenizer.list_tokens(0))
        if dropped_tokens and new_tokens and parent.tokenizer.data_bin_tokens != child.tokenizer.data_bin_tokens:
            logger.warning(
                f"The data-bin's merges differ from those of {path}, so the child loses {len(dropped_tokens):,} of its "
                f"{len(parent):,} tokens and starts far below its parent's quality. To keep them, create the data-bin "
                f"with `charnmt prepare --vocabulary-from {path}`."
            )
            return


def _copy_embedding_rows(
    key: str, parent_rows: Tensor, child_rows: Tensor, parent: Vocabulary, child: Vocabulary
) -> None:
    """Copy the rows of shared tokens, and set each new token's row to the mean of similar tokens' rows."""
    child_to_parent_id = {
        child_id: parent.token_to_id[token]
        for child_id, token in enumerate(child.tokens)
        if token in parent.token_to_id
    }
    child_rows[list(child_to_parent_id)] = parent_rows[list(child_to_parent_id.values())].to(child_rows.dtype)
    index, averaged_count = SimilarTokenIndex(parent), 0
    for child_id, token in enumerate(child.tokens):
        if child_id in child_to_parent_id:
            continue
        if similar_ids := index.find_token_ids(child.tokenizer.get_token_text(token)):
            child_rows[child_id] = parent_rows[similar_ids].float().mean(0)
            averaged_count += 1
    kept_count = len(child_to_parent_id)
    note = f" ({averaged_count:,} initialized from similar tokens)" if averaged_count else ""
    logger.info(
        f"{key}: kept {kept_count:,} tokens, dropped {len(parent) - kept_count:,}, "
        f"new {len(child) - kept_count:,}{note}."
    )


def _suppress_new_tokens(
    parent_rows: Tensor, child_rows: Tensor, parent: Vocabulary, child: Vocabulary, *, is_tied: bool
) -> None:
    """Move the output rows of tokens that the parent lacks to the mean of the parent's rows.

    The mean row's logit is the mean logit, which is far below that of a likely token. A tied row is also the token's
    input embedding, so it keeps a fraction of its offset from the mean.
    """
    new_ids = [token_id for token, token_id in child.token_to_id.items() if token not in parent.token_to_id]
    mean_row = parent_rows[: len(parent)].float().mean(0)
    child_rows[new_ids] = mean_row.lerp(child_rows[new_ids], _TIED_INPUT_FRACTION if is_tied else 0.0)


class SimilarTokenIndex:
    """Finds the tokens of a vocabulary whose text is most similar to that of an out-of-vocabulary token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids_by_text: dict[str, list[int]] = defaultdict(list)
        self._ids_by_character: dict[str, list[int]] = defaultdict(list)
        for token, token_id in vocabulary.token_to_id.items():
            if not is_reserved(token) and (text := vocabulary.tokenizer.get_token_text(token)):
                self._ids_by_text[text].append(token_id)
                for character in set(text):
                    self._ids_by_character[character].append(token_id)

    def find_token_ids(self, text: str) -> list[int]:
        """Return the tokens that have `text` at any word position, or else those that contain it as a character.

        The fallbacks are the other case and then no diacritics: É, é, E, e.
        """
        unaccented = "".join(part for part in unicodedata.normalize("NFKD", text) if not unicodedata.combining(part))
        for variant in (text, text.swapcase(), unaccented, unaccented.swapcase()):
            if token_ids := self._ids_by_text.get(variant) or self._ids_by_character.get(variant):
                return token_ids
        return []
