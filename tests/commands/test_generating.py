"""fairseq-generate, fairseq-interactive and `from_pretrained` with charnmt's task."""

import re

import pytest
import sacrebleu
import torch
from fairseq.models import BaseFairseqModel
from helpers.commands import TASK_FLAGS, get_error_message, run_command, run_successful_command
from helpers.toy_task import format_generate_command, read_text_lines

import charnmt_plugin
from charnmt_plugin.checkpoints.format import read_state
from charnmt_plugin.tokenization.tokenizer import EOS

INTERACTIVE_COMMAND = f"fairseq-interactive data-bin {TASK_FLAGS} --path child/checkpoint_last.pt"
needs_int8 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")


@pytest.fixture(scope="module")
def expected(child):
    return charnmt_plugin.load(child / "child/checkpoint_last.pt").translate(read_text_lines(child / "corpus/test.en"))


@pytest.mark.parametrize("flags", ["", "--remove-bpe"])
def test_generate_prints_and_scores_detokenized_text(child, expected, flags):
    # The output is truncated, so that the score is below 100.
    result = run_successful_command(format_generate_command(f"--max-len-b 19 {flags}"), child)
    references = read_text_lines(child / "corpus/test.toy")
    assert result.get_numbered_lines("S") == read_text_lines(child / "corpus/test.en")
    assert result.get_numbered_lines("T") == references
    assert max(map(len, result.get_numbered_lines("D"))) == 18
    assert {line for line in expected if len(line) <= 18} <= set(result.get_numbered_lines("D"))
    assert str(sacrebleu.corpus_bleu(result.get_numbered_lines("D"), [references])) in result.stdout
    assert "truncated" in result.log


@pytest.mark.parametrize("flags", ["", "--buffer-size 100"])
def test_interactive_translates_blank_and_long_lines(child, expected, flags):
    sources = read_text_lines(child / "corpus/test.en")
    text = "\ufeff" + "\r\n".join([sources[0], "", " ".join(sources * 10), sources[1]])
    result = run_successful_command(f"{INTERACTIVE_COMMAND} {flags}".replace("data-bin", "no-data-bin"), child, text)
    assert result.get_numbered_lines("D") == [expected[0], "", " ".join(expected * 10), expected[1]]


def test_from_pretrained_translates_text(child, expected):
    hub = BaseFairseqModel.from_pretrained(str(child / "child"), "checkpoint_last.pt")
    assert hub.translate(read_text_lines(child / "corpus/test.en")) == expected


def test_sampling_follows_top_k_and_temperature(child, expected):
    greedy = run_successful_command(
        format_generate_command("--sampling --sampling-topk 1 --beam 1"), child
    ).get_numbered_lines("D")
    assert sum(map(str.__eq__, greedy, expected)) >= 36
    high_temperature = run_successful_command(format_generate_command("--sampling --temperature 4 --beam 1"), child)
    assert sum(map(str.__eq__, high_temperature.get_numbered_lines("D"), expected)) < 10
    assert not re.search("<0x0A>|<unk>|<s>", " ".join(high_temperature.get_numbered_lines("H")))


def test_constraints_are_kept(child):
    result = run_successful_command(f"{INTERACTIVE_COMMAND} --constraints --beam 10", child, "The tiger helps.\tzaba\n")
    assert "zaba" in result.get_numbered_lines("D")[0]


def test_prefixes_are_kept(child):
    result = run_successful_command(
        format_generate_command("--prefix-size 6 --gen-subset test --beam 2 --temperature 9"), child
    )
    assert [line[:5].rstrip() for line in result.get_numbered_lines("D")] == [
        line[:5].rstrip() for line in result.get_numbered_lines("T")
    ]


@pytest.mark.parametrize("size", [1, 2])
def test_no_repeat_ngram_size_blocks_repeats(child, size):
    result = run_successful_command(format_generate_command(f"--no-repeat-ngram-size {size} --beam 2"), child)
    for tokens in map(str.split, result.get_numbered_lines("H")):
        ngrams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
        assert len(set(ngrams)) == len(ngrams) > 3


def test_alignments_link_each_output_token_to_source_token(child):
    result = run_successful_command(format_generate_command("--print-alignment --beam 2"), child)
    for source, tokens, links in zip(*map(result.get_numbered_lines, "SHA"), strict=True):
        sources, targets = zip(*(map(int, link.split("-")) for link in links.split()), strict=True)
        assert list(targets) == list(range(len(tokens.split())))
        assert len(set(sources)) > 2 and max(sources) <= len(source)


def test_reference_scores_match_search_scores(child):
    def generate_scores(flags):
        matches = re.findall(
            r"^D-(\d+)\t(\S+)\t(.*)$",
            run_successful_command(format_generate_command(f"--precision fp32 {flags}"), child).stdout,
            re.M,
        )
        return {(index, text): float(score) for index, score, text in matches}

    reference_scores, search_scores = generate_scores("--score-reference"), generate_scores("--nbest 2")
    common = reference_scores.keys() & search_scores.keys()
    assert len(search_scores) == 80 and len(common) > 30
    assert [reference_scores[key] for key in common] == pytest.approx([search_scores[key] for key in common], abs=1e-3)


def test_whole_line_options_reject_line_over_5000_tokens(child):
    assert "at most 5,000" in get_error_message(f"{INTERACTIVE_COMMAND} --print-alignment", child, "a" * 5_001)


@pytest.mark.parametrize("precision", [pytest.param("int8", marks=needs_int8), "fp16"])
def test_generate_supports_inference_only_precision(child, expected, precision):
    result = run_successful_command(format_generate_command(f"--cpu --precision {precision}"), child)
    assert sum(map(str.__eq__, result.get_numbered_lines("D"), expected)) >= 38
    reference = run_successful_command(format_generate_command("--cpu --precision fp32"), child)
    assert result.get_numbered_lines("P") != reference.get_numbered_lines("P")


def test_retain_dropout_makes_scores_depend_on_seed(child, tmp_path):
    state = read_state(child / "child/checkpoint_last.pt")
    state["cfg"]["model"]["dropout"] = 0.1
    torch.save(state, tmp_path / "checkpoint_last.pt")

    def generate_token_scores(flags):
        command = format_generate_command(f"--beam 1 --retain-dropout {flags}", model=tmp_path)
        return run_successful_command(command, child).get_numbered_lines("P")

    assert generate_token_scores("--seed 1") != generate_token_scores("--seed 2")


@pytest.fixture(scope="module")
def short_limit_model(parent, tmp_path_factory):
    """Return the directory of a subword model whose default output limit is 32 characters plus the source's length."""
    directory = tmp_path_factory.mktemp("short_limit")
    state = read_state(parent / "parent/checkpoint_last.pt")
    state["task_state"]["charnmt"]["lengths"]["target_per_source"] = 0.4
    torch.save(state, directory / "checkpoint_last.pt")
    return directory


@pytest.mark.parametrize(
    "flags",
    [
        "--sampling --beam 2 --nbest 2",
        "--no-repeat-ngram-size 2",
        "--diverse-beam-groups 2 --beam 4",
        "--diversity-rate 0.5",
        "--prefix-size 2",
        "--constraints",
    ],
)
def test_upstream_generator_limits_each_output_in_characters(parent, short_limit_model, flags):
    command = format_generate_command(flags, model=short_limit_model)
    if flags == "--constraints":
        command = command.replace("generate", "interactive") + " --buffer-size 40"
    sources = read_text_lines(parent / "corpus/test.en")
    stdin = "".join(f"{source}\tzaba\n" for source in sources)
    result = run_command(command, parent, stdin, inject_fault=suppress_eos)
    assert result.exit_code == 0, result.log[-3000:]
    outputs = re.findall(r"^H-(\d+)\t\S+\t(.*)$", result.stdout, re.MULTILINE)
    assert len({index for index, _ in outputs}) == len(sources) and "truncated" in result.log
    for index, output in outputs:
        token_lengths = get_token_lengths(output)
        # The last token reaches the limit, with a tolerance of 1 for the leading space and rounding.
        limit = len(sources[int(index)]) + 32
        assert sum(token_lengths[:-1]) <= limit + 1 and sum(token_lengths) >= limit - 1


def get_token_lengths(line):
    """Return the length in characters of each token of an H- line. Only a leading UTF-8 byte counts."""
    tokens = re.sub("<0x[^89AB].>", "?", line).split()
    return [0 if re.fullmatch("<0x..>", token) else len(token) for token in tokens]


def suppress_eos():
    """Set the EOS log-probability to -200, so that a hypothesis ends only at the maximum length."""
    from charnmt_plugin.fairseq_adapters.model import CharTransformer

    get_normalized_probs = CharTransformer.get_normalized_probs

    def get_probs_with_unlikely_eos(*args, **kwargs):
        log_probs = get_normalized_probs(*args, **kwargs)
        log_probs[..., EOS] = -200
        return log_probs

    CharTransformer.get_normalized_probs = get_probs_with_unlikely_eos


def test_upstream_generator_ranks_finished_hypotheses_before_truncated_ones(parent, short_limit_model):
    flags = "--sampling --temperature 3 --beam 8 --nbest 8 --lenpen 3"  # This length penalty favors long samples.
    result = run_successful_command(format_generate_command(flags, model=short_limit_model), parent)
    demoted_count = 0
    for index, source in enumerate(read_text_lines(parent / "corpus/test.en")):
        samples = re.findall(rf"^H-{index}\t(\S+)\t(.*)$", result.stdout, re.MULTILINE)
        scores = [float(score) for score, _ in samples]
        for rank in range(1, len(samples)):
            if scores[rank] > scores[rank - 1]:
                demoted_count += 1
                assert all(sum(get_token_lengths(tokens)) >= len(source) + 31 for _, tokens in samples[rank:])
    assert demoted_count > 5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fairseq-generate data-bin --path child/checkpoint_last.pt", "--task bpe_truncation"),
        (format_generate_command("--merges 100"), "does not match the flags"),
        (format_generate_command("", "upstream/data-bin"), "different vocabularies"),
        (format_generate_command("--gen-subset dev"), "no 'dev' split"),
        (format_generate_command("", model="nowhere"), "Cannot read the checkpoint nowhere/checkpoint_last.pt"),
        (f"fairseq-validate data-bin {TASK_FLAGS} --path nowhere.pt --max-tokens 600", "Cannot read the checkpoint"),
        (
            format_generate_command("", "upstream/data-bin", "upstream/model"),
            "was not trained with --task bpe_truncation",
        ),
        (
            format_generate_command("--path child/checkpoint_last.pt:parent/checkpoint_last.pt"),
            "An ensemble needs identical ones",
        ),
        (format_generate_command("--sampling --beam 2"), "needs --nbest (1) to equal --beam (2)"),
        (f"{INTERACTIVE_COMMAND} --sampling", "needs --nbest (1) to equal --beam (5)"),
        (format_generate_command("--sampling-topk 3"), "need --sampling"),
        (format_generate_command("--diverse-beam-groups 2"), "--beam 5 must be a multiple"),
        (format_generate_command("--diversity-rate 1 --match-source-len"), "are mutually exclusive"),
        (f"{INTERACTIVE_COMMAND} --input child/checkpoint_last.pt", "is not UTF-8"),
    ],
)
def test_invalid_command_gives_one_error(child, upstream_model, command, message):
    assert message in get_error_message(command, child)
