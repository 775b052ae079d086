"""The task's training batches against upstream fairseq's collater."""

import pytest
import torch
from fairseq import options, tasks
from fairseq.data import LanguagePairDataset, data_utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from helpers.commands import TASK_FLAGS

from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.fairseq_adapters.datasets import ConcatMonolingualDataset, TrainingDataset
from charnmt_plugin.fairseq_adapters.dictionary import VocabularyDictionary
from charnmt_plugin.tokenization.tokenizer import EOS, PAD


@pytest.mark.parametrize("length_multiple", [1, 16])
def test_training_batch_is_padded_to_required_seq_len_multiple(work_directory, length_multiple):
    flags = f"{work_directory}/data-bin {TASK_FLAGS} --arch char_transformer_small"
    flags += f" --merges 0 --required-seq-len-multiple {length_multiple}"
    config = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), flags.split()))
    task = tasks.setup_task(config.task)
    task._is_training = True
    task.load_dataset("train")
    dataset, indices = task.dataset("train"), [0, 1, 2]
    batch = dataset.collater(indices)

    def collate_lines(side, **options):
        return data_utils.collate_tokens(
            [side[i] for i in indices], PAD, EOS, pad_to_multiple=length_multiple, **options
        )

    assert torch.equal(batch["net_input"]["src_tokens"], collate_lines(dataset.src, left_pad=True))
    assert torch.equal(batch["net_input"]["prev_output_tokens"], collate_lines(dataset.tgt, move_eos_to_beginning=True))
    assert torch.equal(batch["target"], collate_lines(dataset.tgt))


@pytest.mark.parametrize("left_pad", [False, True])
def test_training_batch_matches_upstream(work_directory, left_pad):
    data_bin, sides = DataBin(work_directory / "data-bin"), []
    vocabulary = data_bin.build_vocabulary_pair(data_bin.build_tokenizers(), [7, 7]).source
    for language in data_bin.languages:
        side = ConcatMonolingualDataset(data_bin, "train", language, vocabulary, combine=False, upsample=1)
        sides += [side, side.sizes, VocabularyDictionary(vocabulary)]
    dataset, upstream_dataset = (
        dataset_class(*sides, left_pad_source=left_pad) for dataset_class in (TrainingDataset, LanguagePairDataset)
    )
    expected = upstream_dataset.collater([upstream_dataset[index] for index in range(0, 400, 37)])
    inputs = expected["net_input"]
    inputs["host_tokens"] = inputs["src_tokens"].numpy(), inputs["prev_output_tokens"].numpy()
    torch.testing.assert_close(dataset.collater([dataset[index] for index in expected["id"].tolist()]), expected)
